"""When a step is recorded along with its exchanges.

NCCL allows a rank to launch a graph only while the others launch those that they captured along with it. But
a rank may have a plan of its own, for a short batch say. So a recording serves one combination of all the
ranks' plans, and is made when that comes up for the second time. Until then the step runs in parts.
"""

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence

from ...backends.runtime import Call
from .ranks import Ranks

Launch = Callable[[], None]
Combination = tuple[int, ...]

# Every rank sees the same combinations in the same order, and so forgets the same ones.
_REMEMBERED = 32
# In place of a seat's number, from a rank that cannot use a recording now.
_IN_PARTS = 0


class Turns:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._numbers = ranks, itertools.count(1)
        self.seen: OrderedDict[Combination, None] = OrderedDict()

    def seat(self, exchanges: Sequence[Call]) -> "Seat":
        sizes = [
            (each.dispatch and each.dispatch.collective, [r.nbytes for r in each.regions])
            for each in exchanges
        ]
        digest = zlib.crc32(repr(sizes).encode())
        return Seat(self, next(self._numbers), f"in a step (exchanges {digest:08x})")

    def is_repeated(self, combination: Combination) -> bool:
        """Also notes it."""
        if _IN_PARTS in combination:
            return False
        repeated = combination in self.seen
        self.seen[combination] = None
        self.seen.move_to_end(combination)
        if len(self.seen) > _REMEMBERED:
            self.seen.popitem(last=False)
        return repeated


class Seat:
    """One rank's bound plan. `what` differs between plans whose exchanges do not match."""

    def __init__(self, turns: Turns, number: int, what: str) -> None:
        self._turns, self._number, self._what = turns, number, what
        self._recordings: dict[Combination, Launch] = {}

    def run(self, in_parts: Launch, record: Callable[[], Launch] | None) -> None:
        """Queues one step. Without `record`, every rank runs it in parts."""
        turns = self._turns
        combination = tuple(turns.ranks.meet(self._what, self._number if record else _IN_PARTS))
        with turns.ranks.committed("in a step"):
            self._recordings = {key: each for key, each in self._recordings.items() if key in turns.seen}
            if not (turns.is_repeated(combination) and record):
                in_parts()
                return
            if combination not in self._recordings:
                self._recordings[combination] = record()
            self._recordings[combination]()
