"""Pads the rows that tensor cores read and write to a multiple of eight elements.

Only such rows can be copied in whole chunks. Axes that must have one length, such as a vocabulary's from the
weight through the logits to their gradient, are padded together, so that no copy is made in between. The
padding holds anything, and is masked where it would be summed.
"""

import itertools
from collections.abc import Iterator

from ...ir.copier import Copier
from ...ir.dtypes import is_half
from ...ir.ops import OPS, Kind
from ...ir.ops.axes import Fate, Role
from ...ir.ops.base import with_size
from ...ir.ops.running import identity
from ...ir.program import IRModule, Program, Value, read
from ...ir.support.reachable import reachable
from ...ir.types import Shape, round_up
from ..context import PassContext
from ..cost import on_tensor_cores

CHUNK = 8
LINE = 64  # halves in a line of the cache, to which a long row is padded
LONG_ROW = 2048
# A smaller product, or one that uses each element less often, does not repay the copy of an operand.
LEAST_FLOPS = 1e8
LEAST_SIDE = 32
_LENGTHENED = ("matmul", "transpose", "reshape", "broadcast_to")

Axis = tuple[Value, int]


def pad_rows(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    products = [
        v for v in program.values if v.op == "matmul" and on_tensor_cores(context.spec, v.args[0].type)
    ]
    odd = [(x, axis) for v in products if _is_large(v) for x, axis in _row_axes(v) if x.shape[axis] % CHUNK]
    return _Padder(program, _tied_to(odd, program)).finish() if odd else ir_module


def _is_large(product: Value) -> bool:
    length = product.args[0].shape[-1]
    return min(*product.shape[-2:], length) >= LEAST_SIDE and 2 * product.type.size * length >= LEAST_FLOPS


def _row_axes(product: Value) -> Iterator[Axis]:
    """Those along which memory runs, in the result and under each operand."""
    yield product, len(product.shape) - 1
    for operand in product.args:
        for axis in (len(operand.shape) - 2, len(operand.shape) - 1):
            x, at = operand, axis
            while x.kind is Kind.MOVEMENT and (ties := [old for new, old in _ties(x) if new == at]):
                x, at = ties[0]
            if at == len(x.shape) - 1:
                yield operand, axis


def _fates(value: Value) -> list[tuple[Axis, Fate]]:
    """Those of the operands' axes, if the operator is one that this pass can lengthen."""
    if value.kind not in (Kind.POINTWISE, Kind.REDUCE) and value.op not in _LENGTHENED:
        return []
    table = OPS[value.op].fates(value.type, [x.type for x in value.args], value.attrs)
    return [((x, n), fate) for x, each in zip(value.args, table, strict=True) for n, fate in enumerate(each)]


def _ties(value: Value) -> list[tuple[int, Axis]]:
    """The axes that it keeps, each with an operand's: it would work as well with both longer."""
    return [(fate.to, old) for old, fate in _fates(value) if fate.role is Role.KEPT and fate.to is not None]


def _tied_to(seeds: list[Axis], program: Program) -> set[Axis]:
    neighbours: dict[Axis, list[Axis]] = {}
    for value in program.values:
        pairs = [((value, axis), old) for axis, old in _ties(value)]
        summed = [(old, fate) for old, fate in _fates(value) if fate.role is Role.REDUCED]
        pairs += [(a, b) for (a, one), (b, other) in itertools.combinations(summed, 2) if one == other]
        for a, b in pairs:
            neighbours.setdefault(a, []).append(b)
            neighbours.setdefault(b, []).append(a)
    return reachable(seeds, lambda axis: neighbours.get(axis, ()))


class _Padder:
    """Gives each value a plain copy, and a padded one too where a sum or a product reads it."""

    def __init__(self, program: Program, axes: set[Axis]) -> None:
        self._axes, self._b = axes, Copier(program)
        self._computed: dict[Value, Value] = {}

    def finish(self) -> IRModule:
        b, wanted, padded = self._b, set[Value](), set[Value]()
        for value in reversed(b.program.values):
            sums = value.kind is Kind.REDUCE or value.op == "matmul"
            if (sums or value in wanted) and self._can_run_padded(value):
                padded.add(value)
                wanted.update(value.args)
        return b.finish(b.run(lambda value: self._cropped(value) if value in padded else None))

    def _cropped(self, value: Value) -> Value:
        made = self._computed[value] = self._compute(value)
        return made if made.shape == value.shape else self._b.crop(made, value.shape)

    def _padded_axes(self, value: Value) -> list[int]:
        return [axis for axis in range(len(value.shape)) if (value, axis) in self._axes]

    def _shape(self, value: Value) -> Shape:
        return tuple(
            round_up(size, LINE if size >= LONG_ROW else CHUNK) if (value, axis) in self._axes else size
            for axis, size in enumerate(value.shape)
        )

    def _can_run_padded(self, value: Value) -> bool:
        if not any(map(self._padded_axes, (value, *value.args))):
            return False
        if value.op in ("reshape", "broadcast_to"):
            ties = [tie for tie in _ties(value) if (value, tie[0]) in self._axes]
            kept = all(len(self._padded_axes(x)) == len(ties) for x in (value, *value.args))
            return kept or (value.op == "broadcast_to" and not is_half(value.dtype))
        if is_half(value.dtype):
            return value.op in ("cast", "transpose")
        if value.op == "iota":
            return value.type.size in value.shape
        return value.kind in (Kind.POINTWISE, Kind.REDUCE) or value.op in ("transpose", "matmul", "full")

    def _padded(self, value: Value) -> Value:
        shape, plain = self._shape(value), self._b.copies[value]
        if value in self._computed or shape == value.shape:
            return self._computed.get(value, plain)
        return self._b.pad(plain, shape)

    def _compute(self, value: Value) -> Value:
        if value.op == "matmul":
            return self._again(value, *map(self._zeroed, value.args))
        if value.kind is Kind.REDUCE:
            (x,) = value.args
            summed = [axis for axis in self._padded_axes(x) if axis in value.attrs["axes"]]
            return self._again(value, self._masked(x, summed, identity(value.op, x.dtype)))
        return self._again(value, *map(self._padded, value.args))

    def _again(self, value: Value, *args: Value) -> Value:
        shape = {"shape": self._shape(value)} if "shape" in value.attrs else {}
        return self._b.emit(value.op, *args, **value.attrs | shape)

    def _zeroed(self, value: Value) -> Value:
        """The mask goes before the cast to a half type, into the kernel that stores the operand."""
        if value not in self._computed:
            return self._padded(value)
        if is_half(value.dtype):
            return self._again(value, self._zeroed(value.args[0]))
        return self._masked(value, self._padded_axes(value), 0)

    def _masked(self, value: Value, axes: list[int], fill: float) -> Value:
        b, x = self._b, self._padded(value)
        for axis in axes:
            index = b.emit("iota", shape=with_size((1,) * len(x.shape), axis, x.shape[axis]))
            x = b.emit("where", b.emit("less", index, value.shape[axis]), x, fill)
        return x
