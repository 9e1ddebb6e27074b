"""Operators that every rank of a job runs together. Each becomes a part of a host step of the plan.

Those of one `round` and `bucket` are one exchange, and exchanges happen in that order on every rank. A bucket
is a block of memory, in which the operand lies at `offset` bytes. A whole sum replaces its operand, and a
shard of one goes to `result_offset`. What is sharded has a size that the ranks divide.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from ..state.ranks import shard_type
from ..support.errors import CompileError
from ..types import TensorType
from .axes import mixed
from .base import Kind, Op, one_sweep


def _needs_ranks(*_: Any, **__: Any) -> NoReturn:
    raise CompileError("this operator has a value only among ranks")


def _op(name: str, infer: Callable[..., TensorType]) -> Op:
    return Op(name, Kind.COLLECTIVE, infer, _needs_ranks, axes=mixed, work=one_sweep)


OPS = [
    # The sum over the ranks.
    _op("all_reduce", lambda x, **_: x),
    # This rank's shard of that sum.
    _op("reduce_scatter", lambda x, ranks, **_: shard_type(x, ranks)),
    # The tensor of `shape` whose shards the ranks hold.
    _op("all_gather", lambda x, shape, **_: TensorType(shape, x.dtype)),
]
