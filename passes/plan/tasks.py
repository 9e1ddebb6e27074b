"""The kernel calls of a fused program, with a home for each result and the order that they must keep.

A result is written straight into its slot, after every reader of the slot's old contents. Where no such order
exists, it goes to scratch memory and a copy follows.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...ir.kernel import Kernel, Node
from ...ir.ops import Kind
from ...ir.program import Program, Value
from ...ir.types import Constant, Origin, TensorType
from ..fuse.collectives import exchange_of


@dataclass(eq=False)
class Tensor:
    """One value in memory. A slot's old and new contents are two tensors.

    One that ranks exchange has a `bucket`, and its offset there.
    """

    type: TensorType
    slot: str | None = None
    constant: Constant | None = None
    writer: "Task | None" = None
    bucket: tuple[int, int] | None = None

    @property
    def scratch(self) -> bool:
        return self.slot is None and self.constant is None and self.bucket is None


@dataclass(eq=False)
class Task:
    """`position` is its place in the source, and `after` holds every task that must finish first.

    An exchange among ranks names its `collective` operator, and its kernel is never compiled. Nor is a
    loop's, which has the plan of one `trip`.
    """

    position: int
    kernel: Kernel
    inputs: list[Tensor]
    outputs: list[Tensor]
    origins: tuple[Origin, ...] = ()
    after: list["Task"] = field(default_factory=list)
    collective: str = ""
    trip: Any = None

    @property
    def producers(self) -> list["Task"]:
        return [tensor.writer for tensor in self.inputs if tensor.writer]

    def may_overwrite(self, input: Tensor, output: Tensor) -> bool:
        if self.trip:
            return False
        number = self.outputs.index(output)
        return all(self.kernel.may_overwrite(n, number) for n, x in enumerate(self.inputs) if x is input)


def find_tasks(program: Program) -> list[Task]:
    """In an order that respects every `after`."""
    return _Tasks(program).ordered()


def _is_collective(value: Value) -> bool:
    return value.op != "fused" and value.kind is Kind.COLLECTIVE


class _Tasks:
    def __init__(self, program: Program) -> None:
        self.tasks: list[Task] = []
        self.readers: defaultdict[str | None, list[Task]] = defaultdict(list)
        tensors: dict[Value, Tensor] = {}
        # Each exchange, with the one before it.
        self.earlier: dict[Task, Task] = {}
        exchanges = self._add_exchanges(program, tensors)
        for value in program.values:
            if _is_collective(value):
                continue
            if value.op != "fused":
                tensors[value] = Tensor(value.type, value.attrs.get("slot"), value.attrs.get("data"))
                continue
            if value.attrs["output"] == 0:
                task = self._add(
                    value.attrs["kernel"], [tensors[x] for x in value.args], value.attrs["origins"]
                )
            tensors[value] = task.outputs[value.attrs["output"]]
        for task, members in exchanges.items():
            task.inputs = [tensors[member.args[0]] for member in members]
            for member, sent, received in zip(members, task.inputs, task.outputs, strict=True):
                bucket, offset = sent.bucket = member.attrs["bucket"], member.attrs["offset"]
                if task.collective != "all_gather":
                    received.bucket = bucket, member.attrs.get("result_offset", offset)
        for slot, value in program.results.items():
            tensor = tensors[value]
            if tensor.writer:
                tensor.slot = slot
                old = next((x for x in tensor.writer.inputs if x.slot == slot and not x.writer), None)
                if old and not tensor.writer.may_overwrite(old, tensor):
                    self._divert(tensor)

    def _add_exchanges(self, program: Program, tensors: dict[Value, Tensor]) -> dict[Task, list[Value]]:
        """One task for each, with no inputs yet."""
        found: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
        for value in program.values:
            if _is_collective(value):
                found[exchange_of(value)].append(value)
        exchanges: dict[Task, list[Value]] = {}
        for key in sorted(found):
            members = sorted(found[key], key=lambda member: member.attrs["offset"])
            sent = [Node("slot", (), (), member.args[0].type) for member in members]
            received = [Node(member.op, (n,), (), member.type) for n, member in enumerate(members)]
            kernel = Kernel((*sent, *received), len(sent), tuple(range(len(sent), 2 * len(sent))))
            task = self._add(kernel, [], ())
            task.collective = members[0].op
            if exchanges:
                self.earlier[task] = next(reversed(exchanges))
            exchanges[task] = members
            tensors.update(zip(members, task.outputs, strict=True))
        return exchanges

    def _add(self, kernel: Kernel, inputs: list[Tensor], origins: tuple[Origin, ...]) -> Task:
        task = Task(len(self.tasks), kernel, inputs, [], origins)
        task.outputs = [Tensor(type, writer=task) for type in kernel.operands[kernel.inputs :]]
        self.tasks.append(task)
        for tensor in inputs:
            if tensor.slot is not None and not tensor.writer:
                self.readers[tensor.slot].append(task)
        return task

    def _divert(self, tensor: Tensor) -> None:
        """Nothing ever waits for the copy that this adds, so it is on no cycle."""
        assert tensor.writer
        flat = TensorType((tensor.type.size,), tensor.type.dtype)
        nodes = Node("slot", (), (), flat), Node("reshape", (0,), (("shape", flat.shape),), flat)
        copy = self._add(Kernel(nodes, 1, (1,)), [tensor], tensor.writer.origins)
        copy.outputs[0].type, copy.outputs[0].slot, tensor.slot = tensor.type, tensor.slot, None

    def _waits(self, task: Task) -> list[tuple[Task, Tensor | None]]:
        """What a task waits for: its producers, and for each output the readers that it would overwrite."""
        waits: list[tuple[Task, Tensor | None]] = [(producer, None) for producer in task.producers]
        if task in self.earlier:
            waits.append((self.earlier[task], None))
        for output in task.outputs:
            waits += [(reader, output) for reader in self.readers.get(output.slot, ()) if reader is not task]
        return waits

    def ordered(self) -> list[Task]:
        """A depth-first walk that diverts the smallest result on each cycle that it meets."""
        done: dict[Task, None] = {}
        for root in self.tasks:
            if root in done:
                continue
            path, depth = [(root, self._waits(root))], {root: 0}
            while path:
                task, waits = path[-1]
                if not waits:
                    task.after = list(dict.fromkeys(other for other, _ in self._waits(task)))
                    done[task] = None
                    del depth[path.pop()[0]]
                    continue
                other, output = waits[-1]
                if other in done or (output and output.slot is None):
                    waits.pop()
                elif other not in depth:
                    depth[other] = len(path)
                    path.append((other, self._waits(other)))
                else:
                    overwritten = [x for _, edges in path[depth[other] :] if (x := edges[-1][1])]
                    smallest = min(overwritten, key=lambda tensor: tensor.type.nbytes)
                    self._divert(smallest)
                    while path[-1][0] is not smallest.writer:
                        del depth[path.pop()[0]]
        return list(done)
