"""Buffers that `forward` updates, as parameters that do not train and that the Graph itself writes."""

from typing import Any

from ...graph import Graph
from ...tensor import Tensor
from ..common.effects import tied
from ..common.values import Value, tensor
from .aten.call import array_of, dtype_held

# Every parameter is float32, which holds no more integers than these without a gap.
_MOST_COUNTED = 2**24


def declared_state(g: Graph, name: str, x: Any) -> Tensor:
    """What `forward` reads at its start."""
    array = array_of(x)
    stored = g.parameter(name, array.shape, array.astype("float32"), trainable=False)
    # A mean over ranks may be a little off a whole number.
    return stored if x.is_floating_point() else g.cast(g.round(stored), dtype_held(x.dtype))


def with_write(g: Graph, outputs: list[Tensor], name: str, value: Value) -> list[Tensor]:
    parameter, new = g.parameters[name], tensor(g, value)
    stored = g.stop_gradient(g.cast(new, "float32"))
    if new.dtype == "int32":
        fits = g.max(g.reshape(g.abs(stored), [-1])) < _MOST_COUNTED
        problem = f"the integers in {name!r} must stay below {_MOST_COUNTED:,}, since state is float32"
        (stored,) = tied(g, [stored], fits, "check", None, lambda x, y: g._asserted(x, y, problem))
    return tied(g, outputs, stored, "buffer_update", None, lambda x, y: g._write_state(x, parameter, y))
