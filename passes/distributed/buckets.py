"""Where each tensor that ranks exchange lies. It depends on the parameters alone, never on the batch.

So ranks agree on every exchange even where their plans differ, as for the short last batch of an epoch.
"""

from ...ir.state.ranks import RankSharing, shard_type
from ...ir.types import TensorType, round_up

BUCKET_BYTES = 16 * 2**20
# The largest that any device asks for, since the ranks may be on different ones.
ALIGNMENT = 256

# The rounds of a step, in order.
COUNTS, GRADIENTS, CHECKS, WEIGHTS = range(4)


class Buckets:
    """Fills one bucket after another. Buckets are numbered apart for each `round` that makes them."""

    def __init__(self, round: int, first: int = 0) -> None:
        self._round, self._bucket, self._end = round, (round << 20) + first, 0

    def place(self, nbytes: int) -> dict[str, int]:
        """The attributes of a collective operator."""
        if self._end and self._end + nbytes > BUCKET_BYTES:
            self._bucket, self._end = self._bucket + 1, 0
        offset, self._end = self._end, self._end + round_up(nbytes, ALIGNMENT)
        return {"round": self._round, "bucket": self._bucket, "offset": offset}


def last_first(sharing: RankSharing) -> list[tuple[str, TensorType]]:
    """The trained parameters, roughly in the order in which the backward pass finishes their gradients."""
    return list(sharing.trained.items())[::-1]


def shard_places(sharing: RankSharing) -> dict[str, tuple[dict[str, int], dict[str, int]]]:
    """For each parameter, the places of its gradient and of its updated shard.

    The summed shard goes behind the gradient, since NCCL cannot write over what it still has to send. The
    updated shard then takes the gradient's place.
    """
    buckets, places = Buckets(GRADIENTS, first=1 << 19), {}
    for name, type in last_first(sharing):
        shard = shard_type(type, sharing.ranks).nbytes
        whole = round_up(shard * sharing.ranks, ALIGNMENT)
        place = buckets.place(whole + shard)
        places[name] = place | {"result_offset": place["offset"] + whole}, place | {"round": WEIGHTS}
    return places
