"""The processes that train together. This class is a process on its own; MeetingRanks is one of several."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...backends.runtime import Exchanger
from ...ir.support.errors import InputError

T = TypeVar("T")

_MOST_DIFFERENCES = 12
_LONGEST_SHOWN = 200


class Ranks:
    """Every rank must call the same methods in the same order. `what` says what for, as in "in a step".

    local_rank, local_size  among the ranks on this machine
    folder                  where those leave compiled plans for each other
    exchanger               runs the host steps of plans
    carrier                 the library that it uses
    """

    rank, size = 0, 1
    local_rank, local_size = 0, 1
    folder: Path | None = None
    exchanger: Exchanger | None = None
    carrier = ""

    @property
    def leads(self) -> bool:
        """Whether this is the rank that logs and saves."""
        return self.rank == 0

    def meet(self, what: str, number: int = 0) -> list[int]:
        """Waits for all the ranks, and gives each one's number."""
        return [number]

    def committed(self, what: str) -> contextlib.AbstractContextManager[None]:
        """For work that the others will wait for outside any meeting. An error in it parts the ranks."""
        return contextlib.nullcontext()

    def watch(self, check: Callable[[], None], finish: Callable[[], None]) -> None:
        """For work on a device that the others depend on. A GradkilnError from either function ends the job.

        `check` is called several times a second, from another thread, and `finish` before the process ends.
        """

    def collect(self, what: str, value: Any) -> list[Any]:
        """Each rank's value, which must be fit for JSON."""
        return [value]

    def led(self, what: str, action: Callable[[], T]) -> T | None:
        """The leader alone does it, and gets the result. A GradkilnError is raised on every rank."""
        return action()

    def behind(self, what: str, action: Callable[[], object]) -> None:
        """The leader does it and waits for nobody, so it may be the only caller. Any other waits for that."""
        action()

    def broadcast(self, what: str, array: np.ndarray) -> None:
        """Overwrites a contiguous array with the leader's."""

    def joined(self, what: str, shard: np.ndarray) -> np.ndarray:
        """The ranks' vectors, which have one length, one after another."""
        return shard

    def agree(self, what: str, facts: Callable[[], Mapping[str, object]]) -> None:
        """Refuses on every rank unless all have the same facts."""
        if self.size == 1:
            return
        first, *others = self.collect(what, {name: str(fact) for name, fact in facts().items()})
        found: dict[str, str] = {}
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    ours, theirs = (each.get(name, "absent")[:_LONGEST_SHOWN] for each in (first, other))
                    found.setdefault(name, f"{name}: {ours} on rank 0, but {theirs} on rank {rank}")
        if found:
            lines = list(found.values())[:_MOST_DIFFERENCES]
            lines += [f"and {len(found) - len(lines)} more"] * (len(found) > len(lines))
            raise InputError("the ranks must train the same thing, but differ in:\n  " + "\n  ".join(lines))


ALONE = Ranks()
