"""Tracing what asks for a tensor's values: checks, branches that can go only one way, and `torch.cond`."""

import numbers
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
from torch.utils import _pytree as pytree

from ....ir.support.origins import describe, printable
from ....ir.support.source_tree import ROOT
from ....ir.types import Origin
from ..common.refusals import refuse_unless
from .check_sites import check_at, may_catch
from .marks import ops
from .state_places import is_own_file

_NOT_THE_MODULES = (torch.__path__[0], str(ROOT / "frontend"))
_CALLER = str(Path(__file__).with_name("flat_module.py"))
# Whether each comparison holds for a draw that is below the bound.
_BELOW = {"lt": True, "le": True, "less": True, "gt": False, "ge": False, "greater": False}
_DRAWS = (torch.rand, torch.rand_like)


def _line(frames: Iterable[tuple[FrameType, int]]) -> Origin | None:
    """The first that is neither PyTorch's nor ours."""
    lines = (Origin(frame.f_code.co_filename, line) for frame, line in frames)
    return next((each for each in lines if not each.file.startswith(_NOT_THE_MODULES)), None)


def _is_no_chance(bound: Any) -> bool:
    return isinstance(bound, numbers.Real) and not 0 < float(bound) < 1


def real_branch(error: BaseException | None) -> str | None:
    """The refusal, if the trace failed on a branch or a shape that depends on values."""
    while error is not None and not isinstance(
        error,
        GuardOnDataDependentSymNode
        | DataDependentOutputException
        | DynamicOutputShapeException
        | PendingUnbackedSymbolNotFound,
    ):
        error = error.__cause__
    if error is None:
        return None
    line = _line(list(traceback.walk_tb(error.__traceback__))[::-1])
    return (
        "a branch or a size depends on a tensor's values: choose with torch.where or torch.cond, and set a "
        f"chance of skipping layers to 0\n  {describe(line)}"
    )


class Branches:
    def __init__(self, tokens: list[Any]) -> None:
        self._tokens = tokens
        # The conditions of the branches of `torch.cond` that the trace is in.
        self._within: list[Any] = []
        # By id, uniform draws and comparisons that they settle, each with its version and any truth.
        self._known: dict[int, tuple[Any, int, bool | None]] = {}

    def note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "").strip("_")
        if (
            func in _DRAWS or (name == "uniform" and len(args) == 1 and not kwargs)
        ) and not result.is_inference():
            self._known[id(result)] = result, result._version, None
        elif name in _BELOW and len(args) == 2 and self._entry(args[0]) == [None] and _is_no_chance(args[1]):
            self._known[id(result)] = result, result._version, _BELOW[name] == (args[1] >= 1)

    def _entry(self, x: Any) -> list[bool | None]:
        _, version, truth = self._known.get(id(x), (None, None, None))
        return [truth] if version is not None and version == x._version else []

    def truth(self, x: Any, frame: FrameType, by_call: bool = False) -> bool | None:
        """What the code in `frame` may take the one element of `x` for. None if that depends on its value."""
        if (known := self._entry(x)) and known[0] is not None:
            return known[0]
        if frame.f_code.co_name == "_check_tensor_all_with":
            message = frame.f_locals["message"]
            self.check(x, str(message() if message else ""), frame)
            return True
        found = check_at(frame, by_call)
        if found is None or self._may_be_caught(frame):
            return None
        self.check(x.bool().logical_not() if found.raises_if else x, found.message, frame)
        return not found.raises_if

    def _may_be_caught(self, frame: FrameType) -> bool:
        """By the user's own code, whose branch it then is."""
        for each, _ in traceback.walk_stack(frame):
            if each.f_code.co_filename == _CALLER:
                break
            if is_own_file(each.f_code.co_filename) and may_catch(each):
                return True
        return False

    def check(self, holds: Any, message: str, frame: FrameType) -> None:
        holds = holds.bool().reshape(())
        for taken in self._within:
            holds = holds | ~taken
        problem = ": ".join(filter(None, ("a check failed", printable(" ".join(message.split())))))
        self._tokens.append(ops.check(holds, problem, *_line(traceback.walk_stack(frame)) or ("", 0)))

    def cond(
        self, pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()
    ) -> Any:
        """Both branches are computed."""
        if not isinstance(pred, torch.Tensor):
            return (true_fn if pred else false_fn)(*operands)
        pred = pred.bool().reshape(())
        (first, structure), (second, other) = (
            self._branch(taken, function, operands)
            for taken, function in ((pred, true_fn), (~pred, false_fn))
        )
        types = [[(x.shape, x.dtype) for x in each] for each in (first, second)]
        refuse_unless(
            structure == other and types[0] == types[1],
            "the branches of torch.cond must return tensors of the same shapes and dtypes",
        )
        return pytree.tree_unflatten(
            [torch.where(pred, *pair) for pair in zip(first, second, strict=True)], structure
        )

    def _branch(self, taken: Any, function: Callable[..., Any], operands: Any) -> tuple[list[Any], Any]:
        entered = ops.enter_branch(taken)
        self._within.append(taken)
        results, structure = pytree.tree_flatten(function(*operands))
        self._within.pop()
        refuse_unless(
            results and all(isinstance(x, torch.Tensor) for x in results),
            "the branches of torch.cond must return only tensors",
        )
        return ops.leave_branch(results, entered), structure
