"""A module's contents as C data, of the types in model.c. Nothing here depends on the back end."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...frontend.generation.sampling import CHOOSERS
from ...frontend.generation.state import SIZES, fixed_state
from ...ir.dtypes import DTYPES
from ...ir.plan import ExecutionPlan, KernelCode
from ...train.checkpoint.tensor_file import bytes_of
from ..module.consistency import MOST_ELEMENTS, MOST_MAP_AXES
from ..module.contents import DRAWS, FAULT, SEED, WEIGHT, Contents, Port, Values, Variant, slot
from ..module.formulas import MOST_DEPTH, OPERATORS, Formula
from ..module.generation import CHUNK, PROMPT, SHORT_REST, STEPS_BETWEEN_LOOKS, TOKEN, Layout, text_slot
from ..module.routes import RUN_COST, exact_sizes, preferred, served
from .header import literal

# Of the data, in bytes: enough for any vector, and for a cubin.
ALIGNMENT = 128

_OPERATIONS = {"+": "ADD", "*": "MULTIPLY", "//": "DIVIDE", "min": "MINIMUM"}


class _Serving(NamedTuple):
    """The rows of a Plan's arrays that say which sizes and ids it takes."""

    sizes: Sequence[int] = ()
    run_time: Sequence[int] = ()
    conditions: Sequence[Any] = ()
    ports: Sequence[Any] = ()
    ids: Sequence[Any] = ()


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
        self._tokens: list[tuple[str, int]] = []
        self._formulas: dict[tuple[tuple[str, int], ...], int] = {}
        lasting = contents.lasting_slots()
        self._blocks = {name: n for n, name in enumerate(lasting)}
        sizes = list(contents.variants[0].sizes)
        used = contents.slots_of_runs()
        numbers = {
            "LASTING": len(lasting),
            "SEED": self._blocks[SEED],
            "DRAWS": self._blocks[DRAWS],
            "FAULT": self._blocks[FAULT],
            "MAY_FAULT": int(FAULT in used),
            "FIRST_WEIGHT": self._blocks.get(slot(WEIGHT, 0), 0),
            "WEIGHTS": len(contents.weights),
            "VARIANTS": len(contents.variants),
            "PLANS": len(contents.plans),
            "BATCH": sizes.index(contents.batch) if contents.batch else -1,
            "RUN_COST": RUN_COST,
            "FIRST_SEED": contents.seed,
            "FIRST_DRAWS": contents.draws,
        }
        self.declare(f"enum {{ {', '.join(f'{name} = {value}' for name, value in numbers.items())} }};")
        # A product of axes holds one more number than any of them.
        self.define(ALIGNMENT=ALIGNMENT, MOST_MAP_AXES=MOST_MAP_AXES, MOST_DEPTH=MOST_DEPTH + 1)
        self.array("int64_t", "lasting_bytes", lasting.values())
        weights = [
            (
                literal(w.name),
                self.store(bytes_of(value)),
                w.nbytes // 4,
                int(w.state),
                int(w.storage is not None),
                int(slot(WEIGHT, n) in used),
            )
            for n, w in enumerate(contents.weights)
            for value in [values[w.name]]
        ]
        self.array("Weight", "weights", weights)
        self.array("char *const", "size_names", map(literal, sizes))
        for side, ports in (("input", contents.inputs), ("output", contents.outputs)):
            self.array("char *const", f"{side}_names", (literal(port.name or "") for port in ports))
        self.array("char *const", "size_refusals", map(literal, _size_refusals(contents)))
        variants = [contents.variants[number] for number in preferred(contents)]
        plans = [self._variant(n, contents, variant) for n, variant in enumerate(variants)]
        # The folding plan comes next, and then a Generator's stages.
        for plan in [contents.folding, *contents.plans[1 + len(variants) :]]:
            plans.append(self._plan(len(plans), plan, {}, _Serving()))
        self.define(GENERATES=int(contents.generation is not None))
        if contents.generation:
            self._generation(contents.generation.layout)
        self.array("Token", "tokens", self._tokens)
        self.array("Plan", "plans", plans)

    def _generation(self, layout: Layout) -> None:
        kinds = (PROMPT, TOKEN, *CHOOSERS)
        self.declare(f"typedef enum {{ {', '.join(f'STAGE_{kind.upper()}' for kind in kinds)} }} Kind;")
        self.declare("typedef struct { Kind kind; int64_t length; } Stage;")
        self.array("Stage", "stages", ((f"STAGE_{kind.upper()}", length) for kind, length in layout.stages))
        names = [*fixed_state(*layout[:3]), SIZES]
        self.define(**{f"TEXT_BLOCK_{name.upper()}": self._blocks[text_slot(name)] for name in names})
        self.define(CHUNK=CHUNK, SHORT_REST=SHORT_REST, STEPS_BETWEEN_LOOKS=STEPS_BETWEEN_LOOKS)
        *numbers, stop, bans = layout.defaults
        self.define(**dict(zip(("TEMPERATURE", "TOP_K", "TOP_P", "PENALTY"), numbers, strict=True)))
        self.define(STOPS=len(stop), BANS=len(bans))
        self.array("int32_t", "stops", stop)
        self.array("Ban", "bans", bans)

    def _variant(self, number: int, contents: Contents, variant: Variant) -> tuple[Any, ...]:
        names, outputs, id_limits, conditions = variant.run_time
        run_time = [list(variant.sizes).index(name) for name in names]
        inputs = [
            [
                (f"${names.index(declared)}",) if declared in names else (size,)
                for declared, size in zip(port.shape, shape, strict=True)
            ]
            for port, shape in zip(contents.inputs, variant.inputs, strict=True)
        ]
        if not names:
            outputs = tuple(tuple((size,) for size in shape) for shape in variant.outputs)
            id_limits = tuple(((each.low,), (each.high,)) for each in variant.ids)
        place = functools.partial(self._formula, run_time)
        extents = []
        for port, shape in zip(contents.inputs + contents.outputs, [*inputs, *outputs], strict=True):
            outer, inner = _around_rows(port, shape, contents.rows_of(variant))
            extents.append((place(outer), place(inner), int(port.batch_axis is not None), *_element(port)))
        ids = [
            (each.input, *map(place, limits), int(each.ignore is not None), each.ignore or 0)
            for each, limits in zip(variant.ids, id_limits, strict=True)
        ]
        needs = [(place(margin), literal(need)) for margin, need in conditions]
        serving = _Serving(list(variant.sizes.values()), run_time, needs, extents, ids)
        return self._plan(number, variant.plan, contents.port_slots(variant), serving)

    def _formula(self, run_time: Sequence[int], formula: Formula) -> int:
        """Its place in `tokens`. `run_time` has the number among the caller's sizes of each run-time size."""

        def token(each: int | str) -> tuple[str, int]:
            if isinstance(each, int):
                return "NUMBER", each
            return (_OPERATIONS[each], 0) if each in OPERATORS else ("SIZE", run_time[int(each[1:])])

        tokens = (*map(token, formula), ("END", 0))
        if tokens not in self._formulas:
            self._formulas[tokens] = len(self._tokens)
            self._tokens += tokens
        return self._formulas[tokens]

    def take_text(self) -> str:
        """What has been declared since the last call."""
        lines, self._lines = self._lines, []
        return "\n".join([*lines, ""])

    def define(self, **macros: object) -> None:
        self._lines += (f"#define {name} {value}" for name, value in macros.items())

    def declare(self, text: str) -> None:
        self._lines.append(text)

    def _plan(
        self, number: int, plan: ExecutionPlan, ports: Mapping[str, int], serving: _Serving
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
            self.array("int64_t", f"sizes_{number}", serving.sizes),
            self.array("int64_t", f"run_time_{number}", serving.run_time),
            self.array("int64_t", f"block_bytes_{number}", block_bytes),
            self.array("Condition", f"conditions_{number}", serving.conditions),
            self.array("Extent", f"ports_{number}", serving.ports),
            self.array("IdRange", f"ids_{number}", serving.ids),
            self.array("Constant", f"constants_{number}", constants),
            self.array("Dispatch", f"dispatches_{number}", dispatches),
            self.array("Place", f"operands_{number}", operands),
            *map(len, (serving.run_time, block_bytes, serving.conditions)),
            *map(len, (serving.ids, constants, dispatches, operands)),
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


def _element(port: Port) -> tuple[int, int]:
    """Its bytes in the caller's array, and whether it is signed."""
    size = DTYPES[port.dtype].storage.itemsize if port.dtype == "bool" else DTYPES[port.dtype].bits // 8
    return size, int(not port.dtype.startswith("u"))


def _around_rows(port: Port, shape: Sequence[Formula], rows: int) -> tuple[Formula, Formula]:
    """How many runs of rows the port has, and how many elements are in a row."""
    if port.batch_axis is None:
        return (1,), _product(shape)
    return _product(shape[: port.batch_axis]), (*_product(shape[port.batch_axis :]), rows, "//")


def _product(factors: Iterable[Formula]) -> Formula:
    return (1, *(token for factor in factors for token in (*factor, "*")))


def _size_refusals(contents: Contents) -> Iterator[str]:
    for name, values in served(contents).items():
        if name == contents.batch:
            yield f"the size {name!r} must be from 1 to {MOST_ELEMENTS}"
        elif why := exact_sizes(contents).get(name):
            yield f"the size {name!r} may be {values}, because {why}"
        else:
            yield f"the size {name!r} is below 1 or past its bound: it may be {values}"
