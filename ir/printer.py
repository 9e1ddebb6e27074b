"""A program as text for people: one line for each value, with the user's line that made it."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from .kernel import Kernel
from .ops import OPS
from .ops.base import RESULT, for_result
from .program import Program, read
from .types import Origin


def _call(op: str, operands: Iterable[str], attrs: Mapping[str, Any]) -> str:
    given = ", ".join([*operands, *(f"{key}={attrs[key]!r}" for key in sorted(for_result(attrs)))])
    return f"{op}({given})" + (f"[{attrs.get(RESULT, 0)}]" if op in OPS and OPS[op].results else "")


def _lines(origins: Iterable[Origin | None]) -> str:
    places = dict.fromkeys(f"{PurePath(origin.file).name}:{origin.line}" for origin in origins if origin)
    return f"  # {', '.join(places)}" if places else ""


def format_kernel(kernel: Kernel, name: str) -> str:
    inputs = ", ".join(f"%{n}: {node.type}" for n, node in enumerate(kernel.nodes[: kernel.inputs]))
    body = [
        f"  %{n}: {node.type} = {_call(node.op, (f'%{arg}' for arg in node.args), node.attr)}"
        for n, node in enumerate(kernel.nodes)
        if n >= kernel.inputs
    ]
    outputs = ", ".join(f"%{n}" for n in kernel.outputs)
    return "\n".join([f"kernel {name}({inputs}):", *body, f"  return {outputs}"])


def format_program(program: Program) -> str:
    """`main`, then each distinct kernel and loop body once."""
    names = {value: f"%{n}" for n, value in enumerate(program.values)}
    kernels: dict[Kernel, str] = {}
    lines = ["main:"]
    for n, value in enumerate(program.values):
        operands = [names[arg] for arg in value.args]
        if value.op == "slot":
            lines.append(f"  %{n}: {value.type} = slot {value.attrs['slot']!r}")
        elif value.op != "fused":
            call = _call(value.op, operands, value.attrs)
            lines.append(f"  %{n}: {value.type} = {call}{_lines([value.origin])}")
        elif value.attrs["output"] == 0:
            kernel = value.attrs["kernel"]
            name = kernels.setdefault(kernel, f"{kernel.name}_{len(kernels)}")
            outputs = ", ".join(f"{names[x]}: {x.type}" for x in program.values[n : n + len(kernel.outputs)])
            lines.append(f"  {outputs} = {_call(name, operands, {})}{_lines(value.attrs['origins'])}")
    lines += [f"  slot {slot!r} <- {names[value]}" for slot, value in program.results.items()]
    calls = [*(value.attrs for value in program.values), *(kernel.nodes[-1].attr for kernel in kernels)]
    bodies = dict.fromkeys(attrs["body"] for attrs in calls if "body" in attrs)
    parts = ["\n".join(lines), *(format_kernel(*entry) for entry in kernels.items())]
    parts += [f"{body!r} {format_program(read(body.module)).rstrip()}" for body in bodies]
    return "\n\n".join(parts) + "\n"
