"""A step's graph with its fusion groups, in Graphviz's DOT language, and drawn by its `dot` program."""

import html
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ...ir.ops import Kind
from ...ir.plan import counted
from ...ir.state import slots, update_rule
from ...ir.support.errors import InputError
from ...ir.support.origins import place, printable
from ...ir.types import show

if TYPE_CHECKING:
    from ...passes.plan.ordering import Group
    from ...passes.plan.tasks import Task, Tensor

FORMATS = ("dot", "svg", "png", "pdf")

# With more operators than this, each kernel is one box that lists its operators and slots.
MOST_OPERATORS = 400

_DOT_SECONDS = 120
_LONGEST_LABEL = 200
_COLOURS = {
    Kind.POINTWISE: "#dcedc8",
    Kind.REDUCE: "#ffe0b2",
    Kind.CONTRACTION: "#bbdefb",
    Kind.ATTENTION: "#e1bee7",
}


def to_dot(groups: "Sequence[Group]", numbers: range) -> str:
    """The dispatches of these numbers. The optimizer's settings would join everything, and are left out."""
    tasks = [(number, task) for number in numbers for task in groups[number]]
    detailed = sum(len(task.kernel.nodes) - task.kernel.inputs for _, task in tasks) <= MOST_OPERATORS
    drawing = _Drawing({task: number for number, group in enumerate(groups) for task in group})
    lines = [
        "digraph step {",
        '  graph [fontname="Helvetica", fontsize=11, nodesep=0.2, ranksep=0.3, nslimit=5, mclimit=0.5];',
        '  node [fontname="Helvetica", fontsize=10, shape=box, height=0.2, margin="0.08,0.04"];',
        '  edge [arrowsize=0.6, color="#555555"];',
    ]
    for n, (number, task) in enumerate(tasks):
        lines += (f"  {line}" for line in drawing.kernel(f"k{n}", number, task, detailed))
    return "\n".join([*lines, "}\n"])


class _Drawing:
    def __init__(self, dispatch_of: "dict[Task, int]") -> None:
        self._dispatch_of = dispatch_of
        self._makers: dict[Tensor, str] = {}

    def kernel(self, name: str, number: int, task: "Task", detailed: bool) -> Iterator[str]:
        kernel, colour = task.kernel, _COLOURS.get(task.kernel.kind, "#ffcdd2")
        heading = [
            f"{number}: {kernel.name}",
            *_rows([place(origin) for origin in sorted(task.origins)[:6]], 2),
        ]
        body = {
            n: node
            for n, node in enumerate(kernel.nodes)
            if n >= kernel.inputs and (node.op != "full" or n in kernel.outputs)
        }
        ids = {n: f"{name}_{n}" if detailed else name for n in body}
        for n, tensor in enumerate(task.inputs):
            if tensor not in self._makers and (tensor.writer or (detailed and not _is_setting(tensor))):
                self._makers[tensor] = f"{name}_in{n}"
                yield _memory(self._makers[tensor], self._source(tensor), tensor, "#f5f5f5")
            if tensor in self._makers:
                ids[n] = self._makers[tensor]
        if detailed:
            yield f"subgraph cluster_{name} {{"
            yield f'  label={_label(*heading)}; labeljust=l; style="filled,rounded"; color="{colour}";'
            for n, node in body.items():
                label, width = _label(f"{node.name} {show(node.type.shape)}"), 1 + (n in kernel.anchors)
                yield f"  {ids[n]} [label={label}, style=filled, fillcolor=white, penwidth={width}];"
            yield "}"
        else:
            operators = _rows(counted([node.name for node in body.values()]).split(", "), 3)
            label = _label(*heading, show(kernel.domain.shape), *operators, *_slots_used(task))
            yield f'{name} [label={label}, style="filled,rounded", fillcolor="{colour}"];'
        edges = dict.fromkeys(
            (ids[arg], ids[n]) for n, node in body.items() for arg in node.args if arg in ids
        )
        yield from (f"{source} -> {target};" for source, target in edges if source != target)
        for n, tensor in zip(kernel.outputs, task.outputs, strict=True):
            self._makers[tensor] = ids[n]
            if detailed and tensor.slot is not None:
                yield _memory(f"{name}_out{n}", tensor.slot, tensor, "#fff9c4")
                yield f"{ids[n]} -> {name}_out{n};"

    def _source(self, tensor: "Tensor") -> str:
        if tensor.writer:
            return f"from dispatch {self._dispatch_of[tensor.writer]}"
        return tensor.slot or "constant"


def _is_setting(tensor: "Tensor") -> bool:
    shared = update_rule.SETTINGS, update_rule.once("correction", 0), update_rule.multiplier("")
    return not tensor.writer and (tensor.slot or "").startswith(shared)


def _slots_used(task: "Task") -> list[str]:
    """Those that the user named, without the optimizer's."""
    own = slots.INPUTS, slots.PARAMETERS, slots.OUTPUTS
    uses = {x.slot: "reads" for x in task.inputs if not x.writer} | {x.slot: "writes" for x in task.outputs}
    return [f"{use} {slot}" for slot, use in uses.items() if slot and slot.startswith(own)]


def _rows(words: Sequence[str], width: int) -> list[str]:
    return [", ".join(words[first : first + width]) for first in range(0, len(words), width)]


def _memory(name: str, text: str, tensor: "Tensor", colour: str) -> str:
    label = _label(text, show(tensor.type.shape))
    return f'{name} [label={label}, shape=note, style=filled, fillcolor="{colour}"];'


def _label(*lines: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a quoted label."""
    plain = (html.escape(printable(line)[:_LONGEST_LABEL], quote=False) for line in lines)
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in plain) + '"'


def dot_program() -> str:
    program = shutil.which("dot")
    if program is None:
        raise InputError(
            "drawing needs Graphviz's `dot`, which is not installed: install graphviz, or ask for a .dot file"
        )
    return program


def render(source: str, format: str) -> bytes:
    if format == "dot":
        return source.encode()
    try:
        done = subprocess.run(
            [dot_program(), f"-T{format}"], input=source.encode(), capture_output=True, timeout=_DOT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"`dot` did not finish in {_DOT_SECONDS} s: draw fewer dispatches, with --only"
        ) from None
    except OSError as error:
        raise InputError(f"`dot` could not be run: {error}") from None
    if done.returncode:
        raise InputError(f"`dot` failed: {done.stderr.decode(errors='replace')[:400]}")
    return done.stdout
