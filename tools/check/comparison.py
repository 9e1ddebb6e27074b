"""Finding the first value in which a device and the reference part ways."""

import math
from collections.abc import Mapping

import numpy as np

from ...backends.runtime import bind
from ...frontend.analysis import fault_info
from ...ir import reference
from ...ir.copier import Copier
from ...ir.ops import OPS, Kind
from ...ir.plan import ExecutionPlan
from ...ir.program import IRModule, Program, Value, needed, read
from ...ir.state import slots
from ...ir.support.errors import InputError
from ...ir.types import Origin, show
from ...passes.patterns import with_fused_draws
from ...passes.precision.narrow_operands import precision
from ...passes.precision.round_tf32 import round_tf32
from ...passes.training.autodiff import autodiff
from ...train.build.compiler import BACKWARD, STEP, Entry, compile_ir
from ...train.engine.arrays import from_bytes, to_storage
from ...train.engine.engine import Engine

Arrays = dict[Value, np.ndarray]

_EPSILON = float(np.finfo("float32").eps)
# How many roundings' worth of error the terms of a sum may have gathered on their way through a network.
_TERM_ROUNDING = 16
_COMPARISONS = ("greater", "less", "equal")


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array[np.isfinite(array)].astype("float64")))


def _relative_error(got: np.ndarray, want: np.ndarray, floor: float = 0.0) -> float:
    if want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    return _norm(got[finite] - want[finite]) / max(_norm(want), floor, 1e-30)


class Comparison:
    """`start` holds the contents of every slot, from which each run on the device begins anew."""

    def __init__(
        self, engine: Engine, entry: Entry, start: Mapping[str, np.ndarray], tolerance: float
    ) -> None:
        self._engine, self._entry, self._start, self._tolerance = engine, entry, start, tolerance
        compiler = engine.compiler
        context = compiler.context()
        ir_module = compiler.lower(entry, engine.state.schema)
        if "patterns" not in context.disabled:
            ir_module = with_fused_draws(ir_module)
        ir_module = autodiff(precision(ir_module, context), context)
        self._program = read(round_tf32(ir_module, context))
        self._want = reference.trace(self._program, start)
        results = self._program.results
        self._results = {
            slot: value for slot, value in results.items() if slot not in (slots.FAULT, slots.DRAWS)
        }
        if slots.FAULT in results and (code := int(self._want[results[slots.FAULT]].item())):
            raise InputError(fault_info.fault_message(engine.graph, code))
        self._gradients = {name: results[slots.gradient(name)] for name in engine.state.schema.trained}

    def run(self) -> tuple[dict[str, float], str | None, Origin | None]:
        """The errors by name, and any problem with its line."""
        compiler, schema = self._engine.compiler, self._engine.state.schema
        got = self._execute(compiler.plan(self._entry, schema))
        stepped = {}
        if self._entry.kind == BACKWARD:
            stepped = self._execute(compiler.plan(self._entry._replace(kind=STEP), schema))
        errors = self._errors(got, stepped)
        if nan := self._first_nan():
            return {name: error for name, (error, _) in errors.items()}, *nan
        if any(error > self._tolerance for error, _ in errors.values()):
            inner = self._execute_storing_all()
            self._settle_ties(inner)
            errors = self._errors(got, stepped)
        plain = {name: error for name, (error, _) in errors.items()}
        wrong = {name: value for name, (error, value) in errors.items() if error > self._tolerance}
        if not wrong:
            return plain, None, None
        name = next(iter(wrong))
        effect = f"{name} differs from the reference by {plain[name]:.2g} in relative norm"
        for value in filter(needed(wrong.values()).__contains__, self._program.values):
            if (
                value in inner
                and _relative_error(inner[value], self._want[value], self._floor(value)) > self._tolerance
            ):
                return plain, f"{self._difference(value, inner[value])}\n  so {effect}", value.origin
        return plain, f"{effect}, though every value agrees when each is stored", wrong[name].origin

    def _errors(
        self, got: dict[str, np.ndarray], stepped: dict[str, np.ndarray]
    ) -> dict[str, tuple[float, Value]]:
        errors = {}
        for slot, value in self._results.items():
            want = self._want[value]
            runs = (run[slot].reshape(want.shape) for run in (got, stepped) if slot in run)
            error = max((_relative_error(each, want, self._floor(value)) for each in runs), default=0.0)
            errors[self._describe(slot)] = error, value
        for name, value in self._gradients.items():
            before = self._start[slots.parameter(name)].astype("float64")
            change = before - stepped.get(slots.parameter(name), before).reshape(before.shape)
            # The new weight is rounded to float32, which hides a change that is small beside it.
            floor = max(self._floor(value), self._rounding(_norm(before)))
            errors[f"the update of {name!r}"] = _relative_error(change, self._want[value], floor), value
        return errors

    def _rounding(self, norm: float) -> float:
        """The norm below which rounding at the scale of `norm` alone would pass the tolerance."""
        return 4 * _EPSILON * norm / max(self._tolerance, _EPSILON)

    def _floor(self, value: Value) -> float:
        """A sum whose terms cancel is right only to the rounding of those terms."""
        chosen, factor = self._engine.compiler.precision, 1.0
        if chosen.scaled and value in self._gradients.values():
            value, factor = value.args[0], float(self._want[value.args[1]])
        while len(value.args) == 1 and (value.kind is Kind.MOVEMENT or value.op == "cast"):
            value = value.args[0]
        if value.dtype != "float32" or value.op not in ("sum", "add", "sub", "matmul"):
            return 0.0
        norms = [_norm(self._want[arg]) for arg in value.args]
        terms = math.prod(norms) / math.sqrt(value.args[0].shape[-1]) if value.op == "matmul" else max(norms)
        roundings = max(_TERM_ROUNDING, chosen.epsilon / _EPSILON)
        return self._rounding(roundings * terms * factor)

    def _describe(self, slot: str) -> str:
        kind, name = slot.split(":", 1)
        if kind == "output":
            return f"output {name}"
        return f"the gradient of {name!r}" if kind == "gradient" else f"the new value of {name!r}"

    def _first_nan(self) -> tuple[str, Origin | None] | None:
        """Follows a NaN that reaches a result back to where it arose."""

        def has_nan(value: Value) -> bool:
            return bool(np.isnan(self._want[value]).any())

        tainted = set(filter(has_nan, self._results.values()))
        for value in reversed(self._program.values):
            if value in tainted:
                tainted.update(filter(has_nan, value.args))
        first = next((value for value in self._program.values if value in tainted), None)
        if first is None:
            return None
        where = show(tuple(np.argwhere(np.isnan(self._want[first]))[0].tolist())) if first.shape else "[]"
        if first.op == "slot":
            kind, name = first.attrs["slot"].split(":", 1)
            return f"the first NaN is in {kind} {name!r}, at {where}", first.origin
        return f"the first NaN comes from {first.op}, at {where} of its {first.type}", first.origin

    def _difference(self, value: Value, got: np.ndarray) -> str:
        want = self._want[value]
        with np.errstate(invalid="ignore"):
            gaps = np.where(got == want, 0, np.abs(got.astype("float64") - want))
        index = np.unravel_index(np.argmax(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)), want.shape)
        return (
            f"the first value that differs comes from {value.op}: at {show(tuple(map(int, index)))} of its "
            f"{value.type} the device has {got[index].item():.7g} and the reference {want[index].item():.7g}"
        )

    def _execute_storing_all(self) -> Arrays:
        live, free = needed(self._results.values()), (Kind.LEAF, Kind.GENERATOR)
        computed = [value for value in self._program.values if value in live and value.kind not in free]

        def ir_module() -> IRModule:
            b = Copier(Program(self._program.values, {slots.output(n): x for n, x in enumerate(computed)}))
            return b.finish(b.run())

        if not computed:
            return {}
        got = self._execute(compile_ir(ir_module, self._engine.compiler.context(), "every value"))
        return {value: got[slots.output(n)].reshape(value.shape) for n, value in enumerate(computed)}

    def _settle_ties(self, inner: Arrays) -> None:
        """Where rounding decides a comparison, as at a ReLU's corner, the reference follows the device."""
        decided = {}
        for value in inner:
            if value.op in _COMPARISONS and value.args[0].dtype == "float32":
                a, b = (self._want[arg] for arg in value.args)
                got_a, got_b = (inner.get(arg, self._want[arg]) for arg in value.args)
                with np.errstate(invalid="ignore"):
                    tied = np.abs(a - b) <= np.abs(got_a - a) + np.abs(got_b - b)
                honest = OPS[value.op].reference(got_a, got_b) == inner[value]
                agree = all(_relative_error(*pair) <= self._tolerance for pair in ((got_a, a), (got_b, b)))
                if agree and (tied & honest & (inner[value] != self._want[value])).any():
                    decided[value] = np.where(tied & honest, inner[value], self._want[value])
        if decided:
            self._trace_with(decided)

    def _trace_with(self, decided: Arrays) -> None:
        b, ties = Copier(self._program), {value: f"tie:{n}" for n, value in enumerate(decided)}
        b.run(lambda value: b.slot(ties[value], value.type) if value in ties else None)
        start = dict(self._start) | {slot: decided[value] for value, slot in ties.items()}
        traced = reference.trace(Program(b.values, {}), start)
        self._want = {value: traced[copy] for value, copy in b.copies.items()}

    def _execute(self, plan: ExecutionPlan) -> dict[str, np.ndarray]:
        """The contents of the plan's slots after one run."""
        device = self._engine.device
        types = {buffer.slot: buffer.type for buffer in plan.buffers if buffer.slot is not None}
        memory = {slot: device.allocate(type.nbytes) for slot, type in types.items()}
        held = {slots.parameter(name) for name, _ in self._engine.compiler.precision.stored}
        memory |= {slot: self._engine.state.memory[slot] for slot in held}
        for slot in (types.keys() & self._start.keys()) - held:
            device.write(memory[slot], to_storage(self._start[slot], types[slot].dtype))
        device.record(bind(device, plan, memory))()
        return {slot: from_bytes(device.read(memory[slot]), type) for slot, type in types.items()}
