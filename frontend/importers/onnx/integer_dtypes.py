"""Which of a model's integers have fewer than 64 bits, and so wrap. An array's own dtype says."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...graph import Graph
from ...tensor import Tensor
from ..common.values import Value
from ..common.widths import NARROW, wrapped
from .node import dtype_named


class IntegerDtypes:
    def __init__(self, g: Graph) -> None:
        self._g = g
        self._narrow: dict[Tensor, str] = {}

    def of(self, x: Value) -> str:
        """Only "int32" and the narrower ones are told apart from the rest."""
        return self._narrow.get(x, "int64") if isinstance(x, Tensor) else np.asarray(x).dtype.name

    def of_result(self, schema: Any, position: int, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> str:
        if schema is None:
            return "int64"
        kind = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
        for place, x in enumerate(inputs):
            if x is not None and schema.inputs[min(place, len(schema.inputs) - 1)].type_str == kind:
                return self.of(x)
        if number := attrs.get("to") or attrs.get("dtype"):
            return dtype_named(number)
        return self.of(attrs["value"] if "value" in attrs else inputs[0] if schema.name == "EyeLike" else 0)

    def declare(self, x: Value, dtype: str) -> Value:
        """For a value that is new, and fits the dtype."""
        if isinstance(x, Tensor) and dtype in NARROW:
            self._narrow[x] = dtype
        return x

    def converted(self, x: Value, dtype: str) -> Value:
        """A result, in its dtype."""
        if isinstance(x, np.ndarray):
            return x.astype(dtype if dtype in NARROW else "int64", copy=False) if x.dtype.kind in "iu" else x
        if not isinstance(x, Tensor) or x.dtype != "int32" or self.of(x) == dtype:
            return x
        result = wrapped(self._g, x, dtype)
        # A cast may give back its operand, whose other readers keep the dtype that it had.
        return self.declare(self._g._emit("as_integer", x) if result is x else result, dtype)
