"""Orders tasks and joins small independent ones into shared launches.

The list is made in rounds. All the tasks of a round are ready together, so any of them may share a launch.
A round takes the next step along the longest chain, and every ready task that is near the end of its own
chain (an update, the loss value), since those free memory and may hide beside the chain. All else waits until
it is needed. The same layer therefore gives the same launches wherever it stands.
"""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Node
from ...ir.ops import OPS, Kind
from ...ir.ops.gather import LOOKUPS
from .tasks import Task

MAX_MEMBERS = 8
# Beyond these a launch is a small part of the kernel's time, and its registers would slow the other members.
MAX_JOINED_FLOPS = 100e6
MAX_JOINED_BYTES = 16 * 2**20

NEAR_END = 16  # tasks from the end of a chain
TINY_BYTES = 4096  # may be made long before their use
LARGE_BYTES = 4 * 2**20  # are made in the source's order, which keeps separate chains from piling up
SWELLING = 16  # times more scratch memory made than read, from which a large task waits for its first reader

Group = tuple[Task, ...]


def _flops(kernel: Kernel, node: Node) -> int:
    if node.kind in (Kind.MOVEMENT, Kind.REDUCE, Kind.SCATTER):
        return 0  # They take as long as their bytes do.
    return OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args]).flops


def _bytes(kernel: Kernel) -> int:
    """A table that is only looked up in costs the rows taken, not its whole size."""
    total = sum(type.nbytes for type in kernel.operands)
    for number, table in enumerate(kernel.nodes[: kernel.inputs]):
        users = [node for node in kernel.nodes if number in node.args]
        if users and all(node.op in LOOKUPS and node.args[1] != number for node in users):
            total -= max(0, table.type.nbytes - sum(node.type.nbytes for node in users))
    return total


@functools.lru_cache(maxsize=4096)
def _work(kernel: Kernel) -> tuple[int, int]:
    return sum(_flops(kernel, node) for node in kernel.nodes), _bytes(kernel)


def busy_us(kernel: Kernel, spec: DeviceSpec) -> float:
    """Roughly how long a kernel runs, apart from its launch."""
    flops, nbytes = _work(kernel)
    return flops / spec.flops_per_us + nbytes / spec.bytes_per_us


def order_tasks(tasks: list[Task], spec: DeviceSpec, join: bool) -> list[Group]:
    """`tasks` is in an order that respects `after`, and so is the result.

    An exchange among ranks stops the device, so all that can run before one does.
    """
    stages: list[list[Task]] = [[]]
    exchanges: list[Task] = []
    stage_of: dict[Task, int] = {}
    for task in tasks:
        if task.collective:
            exchanges.append(task)
            stages.append([])
            stage_of[task] = len(exchanges)
        else:
            stage_of[task] = max(map(stage_of.__getitem__, task.after), default=0)
            stages[stage_of[task]].append(task)
    groups = _order_stage(stages[0], spec, join)
    for exchange, stage in zip(exchanges, stages[1:], strict=True):
        groups += [(exchange,), *_order_stage(stage, spec, join)]
    return groups


def _order_stage(tasks: list[Task], spec: DeviceSpec, join: bool) -> list[Group]:
    chains = _Chains(tasks, spec)
    if not join:
        return [(task,) for due, closing in chains.rounds(tasks) for task in (*due, *closing)]
    loose = dict.fromkeys(filter(chains.is_loose, tasks))
    launches: list[list[Task]] = []
    hosts: list[list[Task]] = []  # launches that the loose tasks may join
    needed = {follower for task in loose for follower in chains.followers[task]}
    early = True
    for due, closing in chains.rounds([task for task in tasks if task not in loose]):
        early = early and len(hosts) < NEAR_END and needed.isdisjoint((*due, *closing))
        if spec.branches:
            # The chain runs alone, and what it needs next does not wait for an update.
            critical = max((*due, *closing), key=chains.remaining_us.__getitem__)
            launches.append([critical])
            sets = [[task for task in each if task is not critical] for each in (due, closing)]
        else:
            sets = [[*due, *closing]]
        for each in sets:
            packed = _pack(each, [], spec)
            launches += packed
            hosts += packed if early else []
    first = _pack(loose, hosts, spec)
    return [tuple(sorted(members, key=_member_order)) for members in (*first, *launches)]


def _member_order(task: Task) -> tuple[int, str]:
    """The longest first, so that it starts first; and one order for equal sets, so that they compile once."""
    return -sum(_work(task.kernel)), task.kernel.digest


def _is_small(task: Task) -> bool:
    flops, nbytes = _work(task.kernel)
    alone = task.kernel.kind in (Kind.ATTENTION, Kind.LOOP)
    return not alone and flops <= MAX_JOINED_FLOPS and nbytes <= MAX_JOINED_BYTES


def _pack(tasks: Iterable[Task], existing: list[list[Task]], spec: DeviceSpec) -> list[list[Task]]:
    """Adds each task to a launch with room, among `existing` or the new ones that it returns."""
    # A shader may bind an operand twice: as single elements and as vectors.
    limit = spec.max_operands // 2 if spec.runs_shaders else spec.max_operands
    unfilled = [members for members in existing if _is_small(members[0])]
    made = []
    for task in sorted(tasks, key=_member_order):
        for members in unfilled if _is_small(task) else ():
            operands = sum(len(each.inputs) + len(each.outputs) for each in (task, *members))
            if len(members) < MAX_MEMBERS and operands <= limit:
                members.append(task)
                break
        else:
            made.append([task])
            if _is_small(task):
                unfilled = [*unfilled[-NEAR_END:], made[-1]]
    return made


def _scratch_bytes(task: Task) -> int:
    return sum(tensor.type.nbytes for tensor in task.outputs if tensor.scratch)


def _swells(task: Task) -> bool:
    """Like weights that are joined for the backward pass: running it sooner only holds memory for longer."""
    held = sum(tensor.type.nbytes for tensor in task.inputs if tensor.scratch)
    return _scratch_bytes(task) > max(LARGE_BYTES // 4, SWELLING * held)


class _Chains:
    """For each task, the longest chain that it starts: in tasks, in time, and in tasks that use its data.

    Its turn is its position in the source, or if it swells, the turn of its first follower.
    """

    def __init__(self, tasks: list[Task], spec: DeviceSpec) -> None:
        self.followers: defaultdict[Task, list[Task]] = defaultdict(list)
        self.height = dict.fromkeys(tasks, 0)
        self.data_height = dict.fromkeys(tasks, 0)
        self.remaining_us = dict.fromkeys(tasks, 0.0)
        self.turn = {task: task.position for task in tasks}
        for task in reversed(tasks):
            if _swells(task) and self.followers[task]:
                self.turn[task] = min(map(self.turn.__getitem__, self.followers[task]))
            self.remaining_us[task] += spec.launch_us + busy_us(task.kernel, spec)
            for earlier in filter(self.height.__contains__, task.after):
                self.followers[earlier].append(task)
                self.height[earlier] = max(self.height[earlier], self.height[task] + 1)
                self.remaining_us[earlier] = max(self.remaining_us[earlier], self.remaining_us[task])
            for earlier in filter(self.height.__contains__, task.producers):
                self.data_height[earlier] = max(self.data_height[earlier], self.data_height[task] + 1)

    def is_loose(self, task: Task) -> bool:
        """Whether it needs no round of its own, like a counter: it waits for nothing and starts no chain."""
        if task.after or _scratch_bytes(task) or not _is_small(task):
            return False
        return all(any(other.after for other in follower.after) for follower in self.followers[task])

    def _is_closing(self, task: Task) -> bool:
        holds_memory = any(tensor.scratch for tensor in task.inputs) and not _swells(task)
        return self.data_height[task] <= NEAR_END and (holds_memory or _scratch_bytes(task) <= TINY_BYTES)

    def rounds(self, tasks: list[Task]) -> Iterator[tuple[list[Task], list[Task]]]:
        """Each round as the tasks that the longest chain needs now, and those that close a chain."""
        included = set(tasks)
        blockers = {task: len(included.intersection(task.after)) for task in tasks}
        ready = [task for task in tasks if not blockers[task]]
        waiting = _Waiting()
        while ready or waiting.tasks:
            closing = []
            for task in ready:
                if self._is_closing(task):
                    closing.append(task)
                else:
                    waiting.add(task, self.height[task], self.turn[task])
            due = waiting.take(max((self.height[task] for task in closing), default=0))
            yield due, closing
            ready = []
            for task in (*due, *closing):
                for follower in self.followers[task]:
                    blockers[follower] -= 1
                    if not blockers[follower]:
                        ready.append(follower)
            ready.sort(key=lambda task: task.position)


class _Waiting:
    """Ready tasks, both by the height of their chains and by their turn."""

    def __init__(self) -> None:
        self.tasks: dict[int, Task] = {}
        self._tallest: list[tuple[int, int]] = []
        self._earliest: list[tuple[int, int]] = []

    def add(self, task: Task, height: int, turn: int) -> None:
        self.tasks[task.position] = task
        heapq.heappush(self._tallest, (-height, task.position))
        heapq.heappush(self._earliest, (turn, task.position))

    def take(self, least_height: int) -> list[Task]:
        """The tallest tasks if they are that tall, or the earliest one in place of a large one."""
        taken: list[Task] = []
        while self._tallest and -self._tallest[0][0] >= least_height:
            height, position = self._tallest[0]
            if position in self.tasks:
                if _scratch_bytes(self.tasks[position]) > LARGE_BYTES:
                    return taken or [self._take_earliest()]
                taken.append(self.tasks.pop(position))
                least_height = -height
            heapq.heappop(self._tallest)
        return taken

    def _take_earliest(self) -> Task:
        while self._earliest[0][1] not in self.tasks:
            heapq.heappop(self._earliest)
        return self.tasks.pop(self._earliest[0][1])
