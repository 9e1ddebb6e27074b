"""PyTorch's copies, which may change the dtype."""

from ...common.values import Value, dtype_of
from .call import Call, Converter, each


def _converted(c: Call) -> Value:
    return c["self"] if dtype_of(c["self"]) == c.dtype else c.tensor("self", c.dtype)


CASTS: dict[str, Converter] = {
    **each("alias clone lift_fresh_copy _to_copy", _converted),
}
