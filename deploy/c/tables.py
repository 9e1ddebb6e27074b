"""A module's contents as C data, of the types in model.c. Nothing here depends on the back end."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...ir.dtypes import DTYPES
from ...ir.plan import ExecutionPlan, KernelCode
from ...ir.types import Shape
from ...train.checkpoint.tensor_file import bytes_of
from ..module.contents import DRAWS, FAULT, SEED, WEIGHT, Contents, Port, Values, slot, slots_used
from ..module.manifest import MOST_MAP_AXES
from ..module.routes import RUN_COST
from .header import literal

# Of the data, in bytes: enough for any vector, and for a cubin.
ALIGNMENT = 128


class Tables:
    """The text refers to `data`, a run of arrays that are each aligned, and to `kernels` by their order.

    `kernels` has the code and the binary of each symbol. `plans` is in the order of the C array.
    """

    def __init__(self, contents: Contents, values: Values) -> None:
        self.data: list[Any] = []
        self.nbytes = 0
        self.kernels: dict[str, tuple[KernelCode, bytes]] = {}
        self.plans: list[ExecutionPlan] = []
        self._numbers: dict[str, int] = {}
        self._constants: dict[bytes, int] = {}
        self._lines: list[str] = []
        lasting = contents.lasting_slots()
        self._blocks = {name: n for n, name in enumerate(lasting)}
        sizes = list(contents.variants[0].sizes)
        used = set().union(*(slots_used(variant.plan) for variant in contents.variants))
        numbers = {
            "LASTING": len(lasting),
            "SEED": self._blocks[SEED],
            "DRAWS": self._blocks[DRAWS],
            "FAULT": self._blocks[FAULT],
            "MAY_FAULT": int(FAULT in used),
            "FIRST_WEIGHT": self._blocks.get(slot(WEIGHT, 0), 0),
            "WEIGHTS": len(contents.weights),
            "VARIANTS": len(contents.variants),
            "BATCH": sizes.index(contents.batch) if contents.batch else -1,
            "RUN_COST": RUN_COST,
            "FIRST_SEED": contents.seed,
            "FIRST_DRAWS": contents.draws,
        }
        self.declare(f"enum {{ {', '.join(f'{name} = {value}' for name, value in numbers.items())} }};")
        self.define(ALIGNMENT=ALIGNMENT, MOST_MAP_AXES=MOST_MAP_AXES)
        self.array("int64_t", "lasting_bytes", lasting.values())
        weights = [
            (
                literal(w.name),
                self.store(bytes_of(value)),
                value.size,
                int(w.state),
                int(slot(WEIGHT, n) in used),
            )
            for n, w in enumerate(contents.weights)
            for value in [values[w.name]]
        ]
        self.array("Weight", "weights", weights)
        self.array("char *const", "size_names", map(literal, sizes))
        for side, ports in (("input", contents.inputs), ("output", contents.outputs)):
            self.array("char *const", f"{side}_names", (literal(port.name or "") for port in ports))
        # The largest batch first, and the folding plan last.
        variants = sorted(contents.variants, key=lambda variant: -variant.sizes.get(contents.batch or "", 0))
        plans = []
        for n, variant in enumerate(variants):
            shapes = zip(contents.inputs + contents.outputs, variant.inputs + variant.outputs, strict=True)
            extents = [
                _extent(port, shape, variant.sizes.get(contents.batch or "", 1)) for port, shape in shapes
            ]
            ids = [(r.input, r.low, r.high, int(r.ignore is not None), r.ignore or 0) for r in variant.ids]
            plans.append(
                self._plan(
                    n, variant.plan, contents.port_slots(variant), variant.sizes.values(), extents, ids
                )
            )
        plans.append(self._plan(len(variants), contents.folding, {}, [], [], []))
        self.array("Plan", "plans", plans)

    def take_text(self) -> str:
        """What has been declared since the last call."""
        lines, self._lines = self._lines, []
        return "\n".join([*lines, ""])

    def define(self, **macros: object) -> None:
        self._lines += (f"#define {name} {value}" for name, value in macros.items())

    def declare(self, text: str) -> None:
        self._lines.append(text)

    def _plan(
        self,
        number: int,
        plan: ExecutionPlan,
        ports: Mapping[str, int],
        sizes: Iterable[int],
        extents: list[tuple[int, ...]],
        ids: list[Any],
    ) -> tuple[Any, ...]:
        self.plans.append(plan)
        blocks = self._blocks | {name: n for n, name in enumerate(ports, len(self._blocks))}
        places = [
            (len(blocks) + b.arena if b.slot is None else blocks[b.slot], b.offset) for b in plan.buffers
        ]
        constants = []
        for index, data in plan.constants.items():
            if data not in self._constants:
                self._constants[data] = self.store(memoryview(data))
            constants.append((places[index], self._constants[data], len(data)))
        dispatches, operands = [], list[tuple[int, int]]()
        for dispatch in plan.dispatches:
            code = plan.kernels[dispatch.kernel]
            self.kernels[code.name] = code, plan.binaries[code.binary]
            kernel = self._numbers.setdefault(code.name, len(self._numbers))
            dispatches.append((kernel, code.blocks, len(operands)))
            operands += (places[dispatch.operands[argument]] for argument in code.arguments)
        block_bytes = [*ports.values(), *plan.arenas]
        return (
            self.array("int64_t", f"sizes_{number}", sizes),
            self.array("int64_t", f"block_bytes_{number}", block_bytes),
            self.array("Extent", f"ports_{number}", extents),
            self.array("IdRange", f"ids_{number}", ids),
            self.array("Constant", f"constants_{number}", constants),
            self.array("Dispatch", f"dispatches_{number}", dispatches),
            self.array("Place", f"operands_{number}", operands),
            *map(len, (block_bytes, ids, constants, dispatches, operands)),
        )

    def store(self, data: memoryview) -> int:
        start, padding = self.nbytes, -data.nbytes % ALIGNMENT
        self.data += [data, bytes(padding)]
        self.nbytes += data.nbytes + padding
        return start

    def array(self, type: str, name: str, rows: Iterable[Any]) -> str:
        """C has no empty arrays, so each has one more element, of zeros."""
        items = [_initializer(row) for row in rows]
        self._lines.append(f"static const {type} {name}[{len(items) + 1}] = {{{', '.join(items) or '0'}}};")
        return name


def _initializer(row: Any) -> str:
    return f"{{{', '.join(map(_initializer, row))}}}" if isinstance(row, tuple) else str(row)


def _extent(port: Port, shape: Shape, rows: int) -> tuple[int, ...]:
    size = DTYPES[port.dtype].storage.itemsize if port.dtype == "bool" else DTYPES[port.dtype].bits // 8
    element = size, int(not port.dtype.startswith("u"))
    if port.batch_axis is None:
        return 1, math.prod(shape), 0, *element
    return math.prod(shape[: port.batch_axis]), math.prod(shape[port.batch_axis :]) // rows, 1, *element
