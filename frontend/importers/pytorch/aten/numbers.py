"""Python's float arithmetic on named sizes, such as `length ** -0.5`. It is done on tensors with no axes."""

from collections.abc import Callable, Sequence
from typing import Any

from ....graph import Graph
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from ...common.values import Value, tensor

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(Graph, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    "truediv": Graph.div,
    "sym_float": lambda g, x: x,
    "sym_max": Graph.maximum,
    "sym_min": Graph.minimum,
    **{f"_sym_{name}": getattr(Graph, name) for name in ("sqrt", "sin", "cos", "tanh")},
}


def float_of(g: Graph, function: Any, operands: Sequence[Value]) -> Tensor:
    refuse_unless(function.__name__ in _FUNCTIONS, "this function of a named size is not supported")
    floats = (g.cast(tensor(g, float(x) if isinstance(x, int) else x), "float32") for x in operands)
    return _FUNCTIONS[function.__name__](g, *floats)
