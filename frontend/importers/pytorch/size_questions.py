"""Showing that a trace holds where a named size is 1, without another trace.

It does if the module's Python code asked nothing about sizes that has another answer there, and each call
gives there the shapes that were traced. Where that cannot be shown, `single_sizes.py` decides.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from .aten.nodes import tensors_of

# These answer with plain numbers or truths, which may differ where an axis has one element.
_OF_LAYOUTS = frozenset({"is_contiguous", "stride", "dim_order", "storage_offset", "is_same_size", "equal"})
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Questions:
    """`is_the_modules` says whether the code that is running is the module's, and not an operator's.

    `guards` are the conditions that the module's own questions put on the trace.
    """

    def __init__(self, is_the_modules: Callable[[], bool]) -> None:
        self._is_the_modules = is_the_modules
        self._answers: set[tuple[Any, Any]] = set()
        self._complete = True
        self.guards: list[Any] = []

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        for name in ("guard_bool", "guard_int", "guard_float", "expect_true"):
            yield SymNode, name, self._noting(getattr(SymNode, name))

    def _noting(self, ask: Callable[..., Any]) -> Callable[..., Any]:
        def noting(node: Any, *args: Any) -> Any:
            guards = node.shape_env.guards
            expr, known, answer = node.expr, len(guards), ask(node, *args)
            if self._is_the_modules():
                self._answers.add((expr, answer))
                self.guards += [guard.expr for guard in guards[known:]]
            return answer

        return noting

    def note_call(self, func: Any) -> None:
        """A function from outside PyTorch hides its own questions among those of its operators."""
        home = getattr(func, "__module__", None) or "torch"
        if getattr(func, "__name__", "") in _OF_LAYOUTS or home.partition(".")[0] not in (
            "torch",
            "_operator",
        ):
            self._complete = False

    def answered_alike(self, sizes: Mapping[Any, int]) -> bool:
        with contextlib.suppress(TypeError, ZeroDivisionError):
            return self._complete and all(type(x)(_at(expr, sizes)) == x for expr, x in self._answers)
        return False


def _at(expr: Any, sizes: Mapping[Any, int]) -> Any:
    return expr.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()})


def _calls(program: Any) -> Iterable[Any]:
    """Of operators that give tensors, in blocks too."""
    nodes = (node for module in program.graph_module.modules() for node in module.graph.nodes)
    return (node for node in nodes if hasattr(node.target, "_schema") and tensors_of(node))


def has_its_shapes(program: Any, sizes: Mapping[Any, int]) -> bool:
    """Each kind of call is made once, on tensors that have no memory."""
    numbers: dict[Any, Any] = {}
    tried: set[str] = set()

    def number(x: Any) -> Any:
        if isinstance(x, _SYMBOLIC) and x.node._expr not in numbers:
            numbers[x.node._expr] = x.node.pytype(_at(x.node.expr, sizes))
        return numbers[x.node._expr] if isinstance(x, _SYMBOLIC) else x

    def form(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return _Form([*map(number, x.shape)], [*map(number, x.stride())], x.dtype)
        return torch.device("meta") if isinstance(x, torch.device) else number(x)

    try:
        for node in _calls(program):
            given = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            given, wanted = (
                torch.fx.node.map_aggregate(given, form),
                [form(x).shape for x in tensors_of(node)],
            )
            if (kind := repr((node.target, given, wanted))) not in tried:
                tried.add(kind)
                args, kwargs = pytree.tree_map_only(_Form, _Form.tensor, given)
                if [list(x.shape) for x in pytree.tree_leaves(node.target(*args, **kwargs))] != wanted:
                    return False
    except Exception:
        return False
    return True


@dataclasses.dataclass
class _Form:
    shape: list[int]
    strides: list[int]
    dtype: Any

    def tensor(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
