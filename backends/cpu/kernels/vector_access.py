"""Loads and stores of vectors, by the cheapest instructions that their positions allow."""

from collections.abc import Sequence

from tvm import tirx

from ....ir.dtypes import DTYPES, is_half
from ....ir.state.storage import NF4_LEVELS
from ....ir.types import TensorType, ceil_div
from ...tir.evaluator import Operands, Store
from ...tir.index import ALWAYS, Atom, Guard, Index, within
from ...tir.writer import Array, Expr, converted, integer
from .lanes import LaneWriter, element_of, intrinsic, lanes_of, like, matched, varies
from .vector_math import VectorMath

GATHER_COST = 30
WINDOW_VECTORS = 4


def _unguarded(index: Index) -> Index:
    """The same sum, less the ranges that hold only under a guard."""
    total = Index.of(index.const)
    for atom, c in index.terms.items():
        total += (_unguarded(atom.inner) if atom.kind == "range" else Index({atom: 1})) * c
    return total


def _always_in_range(atom: Atom) -> bool:
    return atom.kind in ("expr", "mod") or (
        atom.kind == "div" and all(map(_always_in_range, atom.inner.terms))
    )


def _spread(index: Index) -> int:
    """At most how far apart the values in two lanes are, where their guard holds."""
    total = 0
    for atom, c in index.terms.items():
        if varies(atom):
            reach = atom.hi - atom.lo
            if atom.kind in ("range", "div"):
                reach = min(reach, ceil_div(_spread(atom.inner), atom.n if atom.kind == "div" else 1))
            total += abs(c) * reach
    return total


class Buffer:
    """Nothing outside its `size` elements is touched, whatever the lanes that a guard rules out hold."""

    def __init__(self, writer: LaneWriter, array: Array, size: int, dtype: str) -> None:
        self.w, self.array, self.size, self.dtype = writer, array, size, dtype
        self.vector = f"{dtype}x{writer.lanes}"
        self.zero = tirx.const(0, dtype)
        self.avx512 = writer.isa.cpu == "x86-64-v4"

    def address(self, position: Index | int) -> Expr:
        return tirx.address_of(self.array[position])

    def _split(self, position: Index) -> tuple[Index, int | None]:
        """The part that all lanes share, and the step between lanes if it is regular."""
        whole = _unguarded(position)
        moving = Index({atom: c for atom, c in whole.terms.items() if varies(atom)})
        step = next(iter(moving.terms.values()), 0)
        return whole - moving, step if moving == self.w.lane * step else None

    def _width(self, position: Index) -> str:
        """A dtype that holds both it and the size."""
        return max(self.w.width(position), self.w.width(self.size))

    def _run(self, base: Index) -> Expr:
        return tirx.Ramp(self.w.offset(base), integer(1, self.w.width(base)), self.w.lanes)

    def load(self, position: Index, guard: Guard = ALWAYS) -> Expr:
        """Zero where the guard fails."""
        w, (base, step) = self.w, self._split(position)
        mask = w.holds(guard) if guard else None
        if step == 1:
            return self._load_run(base, mask)
        if step == 0:
            whole = _unguarded(position)
            value = self.array[base]
            safe = whole.lo >= 0 and whole.hi < self.size and all(map(_always_in_range, whole.terms))
            if mask is not None and not safe:
                # If any lane is wanted, this is where the position already is.
                dtype = self._width(base)
                inside = tirx.Max(converted(w.offset(base), dtype), integer(0, dtype))
                inside = tirx.Min(inside, integer(self.size - 1, dtype))
                value = tirx.BufferLoad(self.array.buffer, [inside])
        else:
            w.irregular += 1
            value = self._load_apart(position, base, step, mask)
        return w.let(value if mask is None else tirx.Select(*matched(mask, value, self.zero)))

    def _load_run(self, base: Index, mask: Expr | None) -> Expr:
        w, whole = self.w, tirx.BufferLoad(self.array.buffer, [self._run(base)])
        if mask is None:
            return w.let(whole)
        masked = intrinsic(self.vector, "masked.load", self.address(base), w.wide(mask), w.wide(self.zero))
        if self.avx512:
            return w.let(masked)
        return w.let(tirx.if_then_else(self._all(mask), whole, masked))

    def _all(self, mask: Expr) -> Expr:
        """Before AVX-512, masked moves are slow enough to be worth a branch around them."""
        return intrinsic("bool", "vector.reduce.and", mask) if lanes_of(mask) > 1 else mask

    def _load_apart(self, position: Index, base: Index, step: int | None, mask: Expr | None) -> Expr:
        w = self.w
        places, dtype = w.let(w.offset(position)), w.width(position)
        # The processor's permutations and gathers take 32-bit places.
        native = self.avx512 and self._width(position) == "int32"
        spread = _spread(position) if step is None else abs(step) * (w.lanes - 1)
        count = min(spread, self.size - 1) // w.lanes + 1
        if native and count <= WINDOW_VECTORS:
            if step is None:
                wanted = places if mask is None else tirx.Select(*matched(mask, places, integer(self.size)))
                first = intrinsic("int32", "vector.reduce.smin", wanted)
            else:
                first = w.index(base + min(step, 0) * (w.lanes - 1))
            w.cost += 6 if step is None else 0
            return self._load_window(places, first, count)
        w.cost += GATHER_COST
        if native and (step is None or mask is not None):
            return self._gather(places, w.wide(w.holds(ALWAYS) if mask is None else mask))
        if mask is not None:
            places = w.let(tirx.Select(*matched(mask, places, integer(0, dtype))))
        elif step is not None and dtype == "int32":
            places = tirx.Ramp(w.let(w.index(base)), integer(step), w.lanes)
        return tirx.BufferLoad(self.array.buffer, [places])

    def _gather(self, places: Expr, wanted: Expr) -> Expr:
        name = "x86.avx512.mask.gather." + ("dps.512" if self.dtype == "float32" else "dpi.512")
        return intrinsic(
            self.vector, name, self.w.wide(self.zero), self.address(0), places, wanted, integer(4)
        )

    def _permute(self, low: Expr, offsets: Expr, high: Expr) -> Expr:
        name = "x86.avx512.vpermi2var." + ("ps.512" if self.dtype == "float32" else "d.512")
        return intrinsic(self.vector, name, low, offsets, high)

    def _load_window(self, places: Expr, first: Expr, count: int) -> Expr:
        """Loads the few whole vectors that hold every wanted element, and permutes them."""
        w, last = self.w, max(self.size - count * self.w.lanes, 0)
        start = w.variable(tirx.Min(tirx.Max(first, integer(0)), integer(last)), last + 1)
        parts = [self.load(*within(start + n * w.lanes + w.lane, self.size)) for n in range(count)]
        offsets = w.let(places - w.index(start))
        low = self._permute(parts[0], offsets, parts[min(1, count - 1)])
        if count <= 2:
            return low
        high = self._permute(parts[2], offsets, parts[-1])
        return tirx.Select(tirx.LT(*matched(offsets, integer(2 * w.lanes))), low, high)

    def store(self, position: Index, value: Expr, guard: Guard = ALWAYS) -> None:
        w, (base, step) = self.w, self._split(position)
        w.cost += 1
        if step == 1:
            self._store_run(base, w.wide(value), w.holds(guard) if guard else None)
        elif step == 0 and lanes_of(value) == lanes_of(w.holds(guard)) == 1:
            with w.when(guard):
                self.array[base] = value
        elif self.avx512 and step is not None and 1 < step <= WINDOW_VECTORS:
            w.irregular += 1
            self._store_spaced(base, step, w.let(w.wide(value)), w.wide(w.holds(guard)))
        else:
            w.irregular += 1
            w.cost += 2 * GATHER_COST
            width = w.width(position)
            places = tirx.Select(*matched(w.holds(guard), w.offset(position), integer(-1, width)))
            spilled = [w.array(w.lanes, dtype) for dtype in (width, self.dtype)]
            for array, each in zip(spilled, (places, value), strict=True):
                w.emit(tirx.BufferStore(array.buffer, w.wide(each), [self._run(Index())]))
            with w.loop(w.lanes) as lane, w.when(tirx.GE(spilled[0][lane], integer(0, width))):
                w.emit(tirx.BufferStore(self.array.buffer, spilled[1][lane], [spilled[0][lane]]))

    def _store_spaced(self, base: Index, step: int, value: Expr, mask: Expr) -> None:
        """Spreads the lanes over `step` vectors, whose masks leave the elements between them alone."""
        w = self.w
        for first in range(0, step * w.lanes, w.lanes):
            places = range(first, first + w.lanes)
            sources = [integer(n // step) for n in places]
            wanted = [integer(w.lanes if n % step else n // step) for n in places]
            spaced = tirx.Shuffle([mask, w.wide(tirx.const(False, "bool"))], wanted)
            self._store_run(base + first, w.let(tirx.Shuffle([value], sources)), w.let(spaced))

    def _store_run(self, base: Index, value: Expr, mask: Expr | None) -> None:
        w, whole = self.w, tirx.BufferStore(self.array.buffer, value, [self._run(base)])
        if mask is None:
            return w.emit(whole)
        masked = tirx.Evaluate(intrinsic("void", "masked.store", value, self.address(base), w.wide(mask)))
        w.emit(masked if self.avx512 else tirx.IfThenElse(self._all(mask), whole, masked))


class HalfBuffer(Buffer):
    """Of 16-bit patterns. The processor gathers only words, so it fetches the one that holds each."""

    def _gather(self, places: Expr, wanted: Expr) -> Expr:
        w, name = self.w, "x86.avx512.mask.gather.dpi.512"
        operands = w.wide(integer(0)), self.address(0), places >> integer(1), wanted, integer(4)
        words = intrinsic(like(places, "int32"), name, *operands)
        return tirx.Cast(self.vector, w.let(words) >> ((places & integer(1)) << integer(4)))

    def _permute(self, low: Expr, offsets: Expr, high: Expr) -> Expr:
        name = "x86.avx512.vpermi2var.hi.256"
        return intrinsic(self.vector, name, low, tirx.Cast(self.vector, offsets), high)


class VectorOperands(Operands):
    """The buffers whose addresses are in `table`."""

    def __init__(
        self, writer: LaneWriter, math: VectorMath, table: Expr, types: Sequence[TensorType]
    ) -> None:
        addresses = writer.view(table, len(types), "int64")
        self.buffers, self._types = [], types
        for n, type in enumerate(types):
            dtype = DTYPES[type.dtype].storage.name
            array = writer.view(tirx.reinterpret("handle", addresses[n]), type.size, dtype)
            self.buffers.append(
                (HalfBuffer if is_half(type.dtype) else Buffer)(writer, array, type.size, dtype)
            )
        super().__init__(writer, math, lambda operand: self.buffers[operand].array)

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        loaded, dtype = self.buffers[operand].load(position, guard), self._types[operand].dtype
        return self.math.widen(self.math.cast(loaded, "uint32"), dtype) if is_half(dtype) else loaded

    def level(self, operand: int, first: int, code: Expr) -> Expr:
        """A permutation of registers, where the processor has one."""
        buffer, w = self.buffers[operand], self.buffers[operand].w
        if lanes_of(code) == 1 or not (buffer.avx512 or "AVX2" in w.isa.needs):
            return super().level(operand, first, code)
        code, parts = (
            w.let(code),
            [buffer.load(w.lane + first + n) for n in range(0, NF4_LEVELS.size, w.lanes)],
        )
        name = "x86.avx512.permvar.si.512" if buffer.avx512 else "x86.avx2.permd"
        low, *high = (intrinsic(buffer.vector, name, part, code) for part in parts)
        in_low = tirx.LT(*matched(code, integer(w.lanes)))
        return self.math.from_bits(tirx.Select(in_low, low, high[0]) if high else low)

    def store(self, stores: Sequence[Store]) -> None:
        for operand, position, guard, value in stores:
            stored = tirx.Cast(like(value, "int32"), value) if element_of(value) == "bool" else value
            if is_half(self._types[operand].dtype):
                stored = self.math.cast(self.math.narrow(value, self._types[operand].dtype), "uint16")
            self.buffers[operand].store(position, stored, guard)
