"""A loop is planned as one task that owns all its memory. Then its body's launches are repeated.

So a plan has no loops: only the rows that the same kernels are bound to move from trip to trip.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir.body import operand_slot, result_slot
from ...ir.device import DeviceSpec
from ...ir.ops import Kind
from ...ir.program import IRModule
from ...ir.short_products import has_short_products
from ...ir.types import TensorType
from .memory import Place, place_tensors
from .ordering import Group
from .tasks import Task, Tensor


@dataclass
class Trip:
    """The body's launches and the places of its scratch tensors. Its task has further operands for them.

    constants  the body's own, which are the task's last inputs
    arenas     the numbers of the body's, which are the task's last outputs. Spare carries come before
    """

    groups: list[Group]
    places: dict[Tensor, Place]
    constants: list[Tensor]
    arenas: list[int]


def plan_bodies(tasks: Sequence[Task], spec: DeviceSpec, order: Callable[[IRModule], list[Group]]) -> None:
    """`order` gives the launches of a fused program."""
    for task in (task for task in tasks if task.kernel.kind is Kind.LOOP):
        attrs = task.kernel.nodes[-1].attr
        groups = order(attrs["body"].module)
        if has_short_products(spec) and [len(group) for group in groups] == [1]:
            ((only,),) = groups
            only.kernel = replace(only.kernel, settled=()) if only.kernel.short_product else only.kernel
        places, sizes = place_tensors(groups, spec)
        arenas = sorted({place.arena for x, place in places.items() if x.scratch})
        task.trip = Trip(groups, places, [x for x in places if x.constant is not None], arenas)
        spares = [x.type for x in task.outputs[: attrs["carries"]]]
        types = [*spares, *(TensorType((sizes[n] // 4,), "int32") for n in arenas)]
        task.inputs = [*task.inputs, *task.trip.constants]
        task.outputs = [*task.outputs, *(Tensor(type, writer=task) for type in types)]


def repeated(groups: Sequence[Group], places: dict[Tensor, Place]) -> list[Group]:
    """The launches that run. `places` gains those of the rows, and of the bodies' tensors."""
    return [each for group in groups for each in (_trips(group[0], places) if group[0].trip else [group])]


def _trips(task: Task, places: dict[Tensor, Place]) -> Iterator[Group]:
    trip, attrs, count = task.trip, task.kernel.nodes[-1].attr, len(task.kernel.outputs)
    trips, carries, shared = attrs["trips"], attrs["carries"], attrs["carries"] + attrs["sequences"]

    def inside(whole: Tensor, offset: int, type: TensorType) -> Tensor:
        places[part := Tensor(type)] = Place(places[whole].arena, places[whole].offset + offset, type.nbytes)
        return part

    arenas = dict(zip(trip.arenas, task.outputs[count + carries :], strict=True))
    fixed = {x: inside(arenas[at.arena], at.offset, x.type) for x, at in trip.places.items() if x.scratch}
    fixed |= zip(trip.constants, task.inputs[task.kernel.inputs :], strict=True)
    stacks = {operand_slot(n): task.inputs[n] for n in range(carries, shared)}
    stacks |= {result_slot(n): task.outputs[n] for n in range(carries, count)}
    whole = {operand_slot(n): task.inputs[n] for n in range(shared, task.kernel.inputs)}
    ported = {
        x: x.slot for group in trip.groups for each in group for x in (*each.inputs, *each.outputs) if x.slot
    }
    before, later = task.inputs[:carries], _after_the_first(task)
    for number in range(trips):
        # The carries take turns between two places, so that the last trip writes the results.
        after = task.outputs[count if (trips - number) % 2 == 0 else 0 :][:carries]
        for n in range(carries):
            whole[operand_slot(n)], whole[result_slot(n)] = before[n], after[n]
        row, homes = trips - 1 - number if attrs["reverse"] else number, dict(fixed)
        for x, slot in ported.items():
            stack = stacks.get(slot)
            homes[x] = inside(stack, row * (stack.type.nbytes // trips), x.type) if stack else whole[slot]
        groups = later if number else trip.groups
        yield from repeated([tuple(_bound(each, homes) for each in group) for group in groups], places)
        before = after


def _after_the_first(task: Task) -> list[Group]:
    """A trip of one kernel waits for the trip before, which has waited for what the whole loop reads."""
    groups, attrs = task.trip.groups, task.kernel.nodes[-1].attr
    if not groups or (only := groups[0][0]).kernel.settled is None:
        return groups
    carries, shared = attrs["carries"], attrs["carries"] + attrs["sequences"]
    if {x.slot for x in only.inputs}.isdisjoint(map(operand_slot, range(carries))):
        return groups
    # Another loop fills a stack row by row, so its first row says nothing of the others.
    ready = {
        operand_slot(n)
        for n, x in enumerate(task.inputs[: task.kernel.inputs])
        if n >= shared or (n >= carries and x.writer and not x.writer.trip)
    }
    settled = tuple(n for n, x in enumerate(only.inputs) if x.slot in ready)
    return [(replace(only, kernel=replace(only.kernel, settled=settled)),)]


def _bound(task: Task, homes: Mapping[Tensor, Tensor]) -> Task:
    return replace(task, inputs=[homes[x] for x in task.inputs], outputs=[homes[x] for x in task.outputs])
