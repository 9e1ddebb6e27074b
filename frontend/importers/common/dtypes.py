"""Which of Graph's three dtypes holds each of a model's."""

from typing import Any

from ....ir.dtypes import SMALL_INTEGERS
from .refusals import UnsupportedError

_HELD_AS = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int32", "int64", *SMALL_INTEGERS), "int32"),
    "bool": "bool",
}


def held_as(dtype: Any) -> str:
    if str(dtype) not in _HELD_AS:
        advice = ": convert it to float32" if str(dtype) == "float64" else ""
        raise UnsupportedError(f"the dtype {dtype} is not supported{advice}")
    return _HELD_AS[str(dtype)]
