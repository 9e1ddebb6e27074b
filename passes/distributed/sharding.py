"""What an update needs when each rank makes only its shard of it."""

from ...ir.program import Builder, Value
from ...ir.state.ranks import RANK, SLOTS, RankSharing, shard_type
from .buckets import CHECKS, Buckets, shard_places


def padded(b: Builder, x: Value, ranks: int) -> Value:
    """Its elements, followed by as many zeros as make them divide among the ranks."""
    size = shard_type(x.type, ranks).size * ranks
    return x if size == x.type.size else b.pad(b.reshape(x, (x.type.size,)), (size,))


class Sharding:
    def __init__(self, b: Builder, sharing: RankSharing) -> None:
        self._b, self._sharing = b, sharing
        self._places, self._checks = shard_places(sharing), Buckets(CHECKS)

    def own(self, x: Value) -> Value:
        """This rank's shard of a tensor that every rank has whole."""
        b, ranks = self._b, self._sharing.ranks
        rows = b.reshape(padded(b, x, ranks), (ranks, shard_type(x.type, ranks).size))
        return b.emit("take", rows, b.slot(RANK, SLOTS[RANK]), axis=0)

    def whole(self, name: str, shard: Value) -> Value:
        """The parameter, from every rank's updated shard."""
        b, type, place = self._b, self._sharing.trained[name], self._places[name][1]
        size = shard.type.size * self._sharing.ranks
        if size == type.size:
            return b.emit("all_gather", shard, shape=type.shape, **place)
        gathered = b.emit("all_gather", shard, shape=(size,), **place)
        return b.reshape(b.crop(gathered, (type.size,)), type.shape)

    def total(self, x: Value) -> Value:
        """The sum over the ranks of a number that each found in its shards."""
        return self._b.emit("all_reduce", x, **self._checks.place(x.type.nbytes))
