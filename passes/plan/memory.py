"""Gives every scratch tensor and constant a place in an arena, reusing the places of dead tensors.

Where launches can overlap, reuse adds an edge from a place's last users to its next writer. So a place is
reused only if that edge is implied already, or if its users lie so far back that they will have finished.
"""

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.device import DeviceSpec
from ...ir.types import round_up
from .ordering import Group, busy_us
from .packing import Span, most_in_use, packed
from .tasks import Task, Tensor

# How far back, in the time of empty launches, a side branch is taken to have finished.
SETTLED_LAUNCHES = 64
# The users of a tensor that takes this long to read fill the device, so waiting for them loses little.
FILLING_LAUNCHES = 32
# Packing again may make a side branch wait, so it must save both this many bytes and this share of the arena.
LEAST_SAVED_BYTES, LEAST_SAVED_SHARE = 16 * 2**20, 0.01


class Place(NamedTuple):
    arena: int
    offset: int
    size: int


def place_tensors(launches: list[Group], spec: DeviceSpec) -> tuple[dict[Tensor, Place], tuple[int, ...]]:
    """The place of each tensor that is not in a slot, and the size of each arena."""
    planner = _Planner(launches, spec)
    for number, launch in enumerate(launches):
        planner.visit(number, launch)
    places, tops = _without_gaps(planner) or (planner.places, planner.arenas.tops)
    # Constants have arenas of their own, so that several plans can share the others.
    lasting = _Arenas(spec)
    for tensor in dict.fromkeys(x for launch in launches for task in launch for x in task.inputs):
        if tensor.constant is not None:
            place = lasting.take(tensor.type.nbytes)
            places[tensor] = place._replace(arena=len(tops) + place.arena)
    arenas = [min(top, spec.max_buffer_bytes) for top in (*tops, *lasting.tops)]
    # A device reads only whole allocations, so each bucket is an arena.
    arena_of: dict[int, int] = {}
    for tensor in (
        x for launch in launches if launch[0].collective for x in launch[0].inputs + launch[0].outputs
    ):
        if tensor.bucket:
            bucket, offset = tensor.bucket
            if bucket not in arena_of:
                arena_of[bucket] = len(arenas)
                arenas.append(0)
            place = places[tensor] = Place(arena_of[bucket], offset, tensor.type.nbytes)
            arenas[place.arena] = max(arenas[place.arena], offset + place.size)
    return places, tuple(arenas)


def _without_gaps(planner: "_Planner") -> tuple[dict[Tensor, Place], list[int]] | None:
    """The planner gave out places without knowing what would come later. These know all the lifetimes."""
    if len(planner.arenas.tops) != 1:
        return None
    (top,), spans = planner.arenas.tops, list(dict.fromkeys(planner.spans.values()))
    worthwhile = top - max(LEAST_SAVED_BYTES, LEAST_SAVED_SHARE * top)
    if most_in_use(spans) > worthwhile:
        return None
    offsets = packed(spans)
    top = max(offset + span.size for span, offset in offsets.items())
    places = {tensor: Place(0, offsets[span], span.size) for tensor, span in planner.spans.items()}
    return (places, [top]) if top <= worthwhile else None


class _Arenas:
    """A best-fit allocator that merges free neighbours and grows its arenas as needed."""

    def __init__(self, spec: DeviceSpec) -> None:
        self.spec = spec
        self.tops: list[int] = []
        self._by_size: list[tuple[int, int, int]] = []
        self._starting: dict[tuple[int, int], Place] = {}
        self._ending: dict[tuple[int, int], Place] = {}

    def aligned(self, nbytes: int) -> int:
        return round_up(nbytes, self.spec.alignment)

    def fits(self, offset: int, nbytes: int) -> bool:
        return offset + nbytes <= self.spec.max_buffer_bytes

    def take(self, nbytes: int) -> Place:
        size = self.aligned(nbytes)
        for n in range(bisect.bisect_left(self._by_size, (size,)), len(self._by_size)):
            room, arena, offset = self._by_size[n]
            if self.fits(offset, nbytes):
                self._claim(Place(arena, offset, room))
                if room > size:
                    self.release(Place(arena, offset + size, room - size))
                return Place(arena, offset, size)
        for arena, top in enumerate(self.tops):
            last = self._ending.get((arena, top))
            offset = last.offset if last else top
            if self.fits(offset, nbytes):
                if last:
                    self._claim(last)
                self.tops[arena] = offset + size
                return Place(arena, offset, size)
        self.tops.append(size)
        return Place(len(self.tops) - 1, 0, size)

    def release(self, place: Place) -> None:
        arena, offset, size = place
        for neighbour in (self._ending.get((arena, offset)), self._starting.get((arena, offset + size))):
            if neighbour:
                self._claim(neighbour)
                offset, size = min(offset, neighbour.offset), size + neighbour.size
        self._starting[arena, offset] = self._ending[arena, offset + size] = Place(arena, offset, size)
        bisect.insort(self._by_size, (size, arena, offset))

    def _claim(self, place: Place) -> None:
        arena, offset, size = place
        del self._starting[arena, offset], self._ending[arena, offset + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, arena, offset))]


@dataclass
class _Vacated:
    """The place of a dead tensor whose users may still be running."""

    place: Place | None
    users: list[int]
    span: Span

    def give_up(self, number: int) -> Place:
        assert self.place
        place, self.place, self.span.end = self.place, None, min(self.span.end, number)
        return place


class _Planner:
    def __init__(self, launches: list[Group], spec: DeviceSpec) -> None:
        self.spec = spec
        self.arenas = _Arenas(spec)
        self.places: dict[Tensor, Place] = {}
        self.spans: dict[Tensor, Span] = {}
        self._count = len(launches)
        self._vacated: deque[_Vacated] = deque()
        self._users: defaultdict[Tensor, list[int]] = defaultdict(list)
        self._launch_of = {task: number for number, launch in enumerate(launches) for task in launch}
        self._ancestors: list[int] = []  # of each launch, as a set of bits
        self._starts_us = [0.0]  # of each launch, were they to run one by one
        for number, launch in enumerate(launches):
            for task in launch:
                for tensor in dict.fromkeys((*task.inputs, *task.outputs)):
                    self._users[tensor].append(number)
            busy = sum(busy_us(task.kernel, spec) for task in launch)
            self._starts_us.append(self._starts_us[-1] + spec.launch_us + busy)

    def visit(self, number: int, launch: Group) -> None:
        if self.spec.branches:
            reached = 0
            for earlier in {self._launch_of[other] for task in launch for other in task.after}:
                reached |= self._ancestors[earlier] | 1 << earlier
            self._ancestors.append(reached)
        while self._vacated and self._has_settled(self._vacated[0].users[-1], number):
            vacated = self._vacated.popleft()
            if vacated.place:
                self.arenas.release(vacated.give_up(number))

        touched = dict.fromkeys(x for task in launch for x in (*task.inputs, *task.outputs) if x.scratch)
        dying = dict.fromkeys(tensor for tensor in touched if self._users[tensor][-1] == number)
        for task in launch:
            for output in filter(touched.__contains__, task.outputs):
                donor = self._donor(task, output, dying, number)
                if donor:
                    del dying[donor]
                    self.places[output], self.spans[output] = self.places[donor], self.spans[donor]
                else:
                    self.places[output] = self._take(output.type.nbytes, number)
                    self.spans[output] = Span(self.arenas.aligned(output.type.nbytes), number, self._count)
        self._vacated.extend(_Vacated(self.places[x], self._users[x], self.spans[x]) for x in dying)
        for tensor in dying:
            if tensor.type.nbytes >= FILLING_LAUNCHES * self.spec.launch_us * self.spec.bytes_per_us:
                self.spans[tensor].end = number + 1

    def _has_settled(self, user: int, number: int) -> bool:
        gap_us = self._starts_us[number] - self._starts_us[user + 1]
        return user < number and (not self.spec.branches or gap_us >= SETTLED_LAUNCHES * self.spec.launch_us)

    def _have_finished(self, users: list[int], number: int) -> bool:
        return all(
            user < number and (self._has_settled(user, number) or self._ancestors[number] >> user & 1)
            for user in reversed(users)
        )

    def _donor(self, task: Task, output: Tensor, dying: dict[Tensor, None], number: int) -> Tensor | None:
        """An input that the task is the last to read, and may overwrite as it goes."""
        for tensor in task.inputs:
            alike = (tensor.type.size, tensor.type.dtype) == (output.type.size, output.type.dtype)
            free = alike and tensor in dying and self._have_finished(self._users[tensor][:-1], number)
            if free and task.may_overwrite(tensor, output):
                return tensor
        return None

    def _take(self, nbytes: int, number: int) -> Place:
        size = self.arenas.aligned(nbytes)
        for vacated in self._vacated:
            place = vacated.place
            suits = place and size <= place.size < 2 * size and self.arenas.fits(place.offset, nbytes)
            if place and suits and self._have_finished(vacated.users, number):
                return vacated.give_up(number)
        return self.arenas.take(nbytes)
