"""Operators that every rank of a job runs together. Each becomes a part of a host step of the plan.

Those of one `round` and `bucket` are one exchange, and exchanges happen in that order on every rank. A bucket
is a block of memory, in which the operand lies at `offset` bytes. A whole sum replaces its operand, and a
shard of one goes to `result_offset`. What is sharded has a size that the ranks divide.
"""

from typing import Any, NoReturn

from ..state.ranks import shard_type
from ..support.errors import CompileError
from ..types import TensorType
from .base import Kind, Op


def _needs_ranks(*_: Any, **__: Any) -> NoReturn:
    raise CompileError("this operator has a value only among ranks")


OPS = [
    # The sum over the ranks.
    Op("all_reduce", Kind.COLLECTIVE, lambda x, **_: x, _needs_ranks),
    # This rank's shard of that sum.
    Op("reduce_scatter", Kind.COLLECTIVE, lambda x, ranks, **_: shard_type(x, ranks), _needs_ranks),
    # The tensor of `shape` whose shards the ranks hold.
    Op("all_gather", Kind.COLLECTIVE, lambda x, shape, **_: TensorType(shape, x.dtype), _needs_ranks),
]
