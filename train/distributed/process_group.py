"""Ranks that share PyTorch's default process group, as under torchrun."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from ...ir.support.errors import TrainingError
from .exchange import Wire
from .meetings import MeetingRanks


@functools.cache
def ranks_of(_default_group: Any) -> "GroupRanks":
    """The first call for a group waits for the other ranks."""
    return GroupRanks()


def _patience() -> timedelta:
    """A new group does not inherit the program's. It is no shorter than PyTorch's own, since builds wait."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(place), "options", None) for place in world._device_types)
    return max([dist.default_pg_timeout, *(each._timeout for each in options if each is not None)])


class GroupRanks(MeetingRanks):
    """In a Gloo group of its own, since the program's may take only CUDA tensors, or be in use."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_patience())
        self._notes: list[Any] = []
        operations = self._sum, self._sum_shards, self._gather, self._broadcast
        wire = Wire("torch.distributed", dist.get_rank(), dist.get_world_size(), *operations)
        super().__init__(wire, socket.gethostname())

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            self._apart = True
            reason = str(error).partition("\n")[0]
            raise TrainingError(
                f"rank {self.rank} has lost the others ({reason}): every rank must make the same number of "
                "steps, while the process group lasts"
            ) from None

    def _sum(self, array: np.ndarray) -> None:
        with self._connected():
            dist.all_reduce(torch.from_numpy(array), group=self._group)

    def _sum_shards(self, table: np.ndarray, own: np.ndarray) -> None:
        self._sum(table)
        own[:] = table[self.rank]

    def _gather(self, own: np.ndarray, table: np.ndarray) -> None:
        rows = torch.from_numpy(table).view(self.size, -1)
        with self._connected():
            dist.all_gather(list(rows), torch.tensor(own, device="cpu").view(-1), group=self._group)

    def _broadcast(self, array: np.ndarray) -> None:
        with self._connected():
            dist.broadcast(torch.from_numpy(array), 0, group=self._group)

    def _swap_purposes(self, sent: np.ndarray, received: np.ndarray, patience: float) -> bool:
        self._gather(sent, received)
        return True

    def _send_note(self, note: np.ndarray) -> None:
        with self._connected():
            sent = torch.tensor(note, device="cpu")
            self._notes += [dist.isend(sent, n, self._group) for n in range(1, self.size)]

    def _await_note(self, meetings: int) -> bool | None:
        note = torch.tensor([-1, 0], device="cpu")
        with self._connected():
            while note[0] < meetings:
                dist.recv(note, 0, self._group)
        return bool(note[1]) if note[0] == meetings else None

    def _leave(self) -> None:
        """The others notice a rank that has gone by its closed connections."""
        if os.getpid() != self._process:
            return
        if self._unfinished:
            self._abort(f"rank {self.rank} has failed {self._unfinished}")
        self._finish_devices()
        self._tidy()

    def _end_job(self) -> NoReturn:
        os._exit(1)
