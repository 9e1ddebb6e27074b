"""The host steps of a plan. Memory that is not the host's goes there and back."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...backends.runtime import Device, Memory, Region


class Wire(NamedTuple):
    """A library's collective operations, on contiguous arrays in the host's memory.

    sum         in place
    sum_shards  from a row for each rank, to the sum of this rank's rows
    gather      from this rank's row, to a row for each rank
    broadcast   in place, from the leader
    """

    name: str
    rank: int
    size: int
    sum: Callable[[np.ndarray], object]
    sum_shards: Callable[[np.ndarray, np.ndarray], object]
    gather: Callable[[np.ndarray, np.ndarray], object]
    broadcast: Callable[[np.ndarray], object]


class Exchanges:
    """An Exchanger. `meet` waits until every rank is about to do the same."""

    def __init__(self, wire: Wire, meet: Callable[[str], object]) -> None:
        self._wire, self._meet = wire, meet
        self._staging = np.empty(0, "float32")

    def __call__(
        self, device: Device, collective: str, sent: Sequence[Region], received: Sequence[Region]
    ) -> Callable[[], None]:
        run = {"all_reduce": self._sum, "reduce_scatter": self._sum_shards, "all_gather": self._gather}
        what = f"in a step ({collective} of {sum(region.nbytes for region in sent)} bytes)"
        return functools.partial(self._step, run[collective], what, device, sent, received)

    def _step(
        self,
        run: Callable[..., None],
        what: str,
        device: Device,
        sent: Sequence[Region],
        received: Sequence[Region],
    ) -> None:
        bucket = _on_host(device, sent[0].memory)
        self._meet(what)
        run(device, bucket, sent, received)

    def _sum(self, device: Device, bucket: np.ndarray, sent: Sequence[Region], _: Sequence[Region]) -> None:
        """The gaps between the tensors hold zeros, and keep them."""
        self._wire.sum(bucket)
        if device.in_place(sent[0].memory) is None:
            device.write(sent[0].memory, bucket)

    def _sum_shards(
        self, device: Device, bucket: np.ndarray, sent: Sequence[Region], received: Sequence[Region]
    ) -> None:
        table, own = self._stage(received)
        for region, columns in zip(sent, _columns(received), strict=True):
            table[:, columns] = _part(bucket, region).reshape(len(table), -1)
        self._wire.sum_shards(table, own)
        for region, columns in zip(received, _columns(received), strict=True):
            device.write(region.memory, own[columns], region.offset)

    def _gather(
        self, device: Device, bucket: np.ndarray, sent: Sequence[Region], received: Sequence[Region]
    ) -> None:
        table, own = self._stage(sent)
        np.concatenate([_part(bucket, region) for region in sent], out=own)
        self._wire.gather(own, table)
        for region, columns in zip(received, _columns(sent), strict=True):
            device.write(region.memory, table[:, columns].ravel(), region.offset)

    def _stage(self, shards: Sequence[Region]) -> tuple[np.ndarray, np.ndarray]:
        """A row for each rank's shards of all the tensors, and one more."""
        rows, width = self._wire.size + 1, sum(region.nbytes // 4 for region in shards)
        if self._staging.size < rows * width:
            self._staging = np.empty(rows * width, "float32")
        table = self._staging[: rows * width].reshape(rows, width)
        return table[:-1], table[-1]


def _on_host(device: Device, memory: Memory) -> np.ndarray:
    found = device.in_place(memory)
    if found is None:
        return device.read(memory).view("float32")
    device.wait()
    return found.view("float32")


def _part(bucket: np.ndarray, region: Region) -> np.ndarray:
    return bucket[region.offset // 4 : (region.offset + region.nbytes) // 4]


def _columns(shards: Sequence[Region]) -> Iterator[slice]:
    end = 0
    for region in shards:
        start, end = end, end + region.nbytes // 4
        yield slice(start, end)
