"""`scan`, which runs a body `trips` times. ir/loops.py writes and reads its calls.

Its operands are the starts of `carries` values that each trip hands on, then `sequences`, of which a trip
reads one row, and then what all trips share. Its results are the last carries, and then a stack of each
further result of the body. With `reverse`, the trips take and fill the rows from the last to the first.
"""

from typing import Any, NoReturn

from ..dtypes import DTYPES
from ..support.errors import CompileError
from ..types import TensorType, round_up
from .axes import mixed
from .base import Kind, Op, one_sweep


def stack_type(row: TensorType, trips: int, alignment: int = 0) -> TensorType:
    """With an `alignment`, rows are flattened and padded unless each starts at such a multiple of bytes."""
    width = DTYPES[row.dtype].storage.itemsize
    if alignment and row.size * width % alignment:
        return TensorType((trips, round_up(row.size * width, alignment) // width), row.dtype)
    return TensorType((trips, *row.shape), row.dtype)


def _infer(
    *_: TensorType, body: Any, carries: int, trips: int, alignment: int = 0, result: int = 0, **__: Any
) -> TensorType:
    made: TensorType = body.types[result]
    return made if result < carries else stack_type(made, trips, alignment)


def _needs_its_body(*_: Any, **__: Any) -> NoReturn:
    raise CompileError("only ir/reference.py can run a loop's body")


OPS = [
    Op(
        "scan",
        Kind.LOOP,
        _infer,
        _needs_its_body,
        lambda b, g, y, *_, **__: b.through_loop(g, y),
        axes=mixed,
        work=one_sweep,
        results=("scan",),
        count=lambda body, **_: len(body.types),
    )
]
