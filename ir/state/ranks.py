"""Data-parallel training as the compiler sees it. All the ranks of a job run the same plans."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..types import TensorType, ceil_div

RANK = "ranks:rank"  # int32 scalar
PRESENT = "ranks:present"  # float32 scalar: 1, or 0 while the rank has no batch of its own

# No slots, but results that one pass leaves for a later one.
BATCH_WEIGHT = "ranks:batch_weight"  # how much the batch counts among others
LABELLED = "ranks:labelled"  # zero if the batch has no labels
# For a loss over a guarded count: this step's divisor, its count, and the divisor of its group so far.
GUARDED = "ranks:step_divisor", "ranks:step_count", "ranks:group_divisor"

# The kinds of `term` in a loss: one that batches add up, one that they average, one that is the same for all
# of them, and a sum over a count that the batch decides.
SUM, MEAN, PENALTY, RATIO = "sum", "mean", "penalty", "ratio"
# A ratio's count, and what is made of that to divide by, such as maximum(count, 1).
COUNT, DIVISOR = "count", "divisor"
# The one count that all of a loss's terms are divided by, which spares it the other marks.
WEIGHT = "weight"
# The counts and sums of a loss that reads the batch through nothing but ratios. With no labels, all are zero.
LABELS = "labels"

# What a user may say that a loss is.
REDUCTIONS = MEAN, SUM

SLOTS = {RANK: TensorType((), "int32"), PRESENT: TensorType(())}


def shard_type(whole: TensorType, ranks: int) -> TensorType:
    """Rank n holds the n-th run of so many elements. Those past the tensor's end are zeros."""
    return TensorType((ceil_div(whole.size, ranks),), whole.dtype)


@dataclass(frozen=True)
class RankSharing:
    """sharded     whether each rank updates only its shard of each parameter
    trained     the types of the parameters that are trained
    statistics  the parameters that the graph itself writes, and that the ranks average
    """

    ranks: int
    sharded: bool
    trained: Mapping[str, TensorType]
    statistics: tuple[str, ...] = ()
