"""Operators of our own, which stand in a trace for what PyTorch's would lose. `aten/marked.py` reads them.

Those that only have an effect give a token, which `finish` ties to the outputs so that the trace keeps them.
"""

from collections.abc import Callable
from typing import Any

import torch

ops = torch.ops.gradkiln
_library = torch.library.Library("gradkiln", "FRAGMENT")


def _copy(x: Any, *_: Any) -> Any:
    return x.clone()


def _copies(tensors: list[Any], *_: Any) -> list[Any]:
    return [x.clone() for x in tensors]


def _token(first: Any, *_: Any) -> Any:
    return (first[0] if isinstance(first, list) else first).new_zeros((), dtype=torch.float32)


def _grouped_result(a: Any, b: Any, offs: Any, bias: Any, out_dtype: Any) -> Any:
    groups = [] if a.ndim != b.ndim else [a.shape[0] if offs is None else offs.shape[0]]
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]], dtype=out_dtype)


def _first_trip(init: list[Any], xs: list[Any]) -> list[Any]:
    """The token has the length of the sequences."""
    return [xs[0].new_zeros(xs[0].shape[:1], dtype=torch.float32), *_copies([*init, *(x[0] for x in xs)])]


def _all_trips(made: list[Any], token: Any, carries: int) -> list[Any]:
    return _copies([*made[:carries], *(x.expand(token.shape[0], *x.shape) for x in made[carries:])])


_MEANINGS: dict[str, Callable[..., Any]] = {
    "stop_gradient(Tensor x) -> Tensor": _copy,
    "joint(Tensor[] inputs) -> Tensor": _token,
    "custom(Tensor x, Tensor joint, int place) -> Tensor": _copy,
    "hooked(Tensor x) -> Tensor": _copy,
    "incoming(Tensor x) -> Tensor": _copy,
    "rule(Tensor incoming, Tensor[] gradients, int[] places) -> Tensor": _token,
    "watched(Tensor x) -> Tensor": _copy,
    "grad(Tensor[] inputs, Tensor[] outputs, Tensor[] given) -> Tensor[]": _copies,
    "check(Tensor holds, str problem, str file, int line) -> Tensor": _token,
    "enter_branch(Tensor taken) -> Tensor": _token,
    "leave_branch(Tensor[] results, Tensor entered) -> Tensor[]": _copies,
    "enter_scan(Tensor[] init, Tensor[] xs) -> Tensor[]": _first_trip,
    "leave_scan(Tensor[] made, Tensor token, int carries) -> Tensor[]": _all_trips,
    "finish(Tensor[] outputs, Tensor[] tokens) -> Tensor[]": _copies,
}
for _schema, _meaning in _MEANINGS.items():
    _library.impl(_library.define(_schema), _meaning, "CompositeExplicitAutograd")
# As in a plain backward pass, a gradient does not itself require one.
_library.impl("incoming", torch.library.fallthrough_kernel, "Autograd")
# PyTorch's own can be traced only in bfloat16, and with rows of a multiple of 16 bytes.
_library.define("grouped_mm(Tensor a, Tensor b, Tensor? offs, Tensor? bias, ScalarType? out_dtype) -> Tensor")
_library.impl("grouped_mm", _grouped_result, "Meta")
