"""Finds the values that must be rounded once, and then read from memory.

A maximum is found again by comparing it with its operand, as its gradient and argmax do. Two evaluations of
that operand may differ in the last bit, where a compiler makes one a fused multiply-add or sums in another
order, and then no element equals the maximum. For the same reason, all that reads what is sorted, or is the
operand of a running maximum, loads it.

A channels-last convolution loads its operands too, since it reads each element many times and in long runs.
So does whatever broadcasts a transposed value often, as a depthwise convolution does its weights.
A grouped product loads the ends of its groups, which each block searches.
A total to which product after product is added is stored each time, so that it stays in one place.
A matrix of halves that is made of parts of sequences is stored, since tensor cores copy evenly spaced rows.
So is one that begins or ends with constant rows, as a loop's states before each trip do.
A table's gradient loads its rows if they come from that table: else the update could not be written in place.
"""

from collections.abc import Sequence

from ...ir.dtypes import is_half
from ...ir.ops import Kind
from ...ir.ops.grouped import GROUPED
from ...ir.program import Value
from ...ir.support.reachable import reachable

OFTEN = 1024
EXTREMES = ("max", "min")
COMPARISONS = ("equal", "less", "greater")
REPEATABLE = (*EXTREMES, "maximum", "minimum", "relu", "neg", "abs", "where", "cast", "barrier")


def pinned_reads(values: Sequence[Value]) -> set[tuple[Value, Value]]:
    """The (user, operand) pairs at which the operand must be loaded. `values` is in topological order."""
    extreme: set[Value] = set()
    compared: set[Value] = set()
    # Values that may differ between evaluations, and the halves of such values, which are the cheaper to pin.
    unsteady: set[Value] = set()
    halves: set[Value] = set()
    reads: set[tuple[Value, Value]] = set()
    for value in values:
        if _repeats(value) and not unsteady.isdisjoint(_floats(value)):
            (halves if value.op == "cast" and is_half(value.dtype) else unsteady).add(value)
        elif not _repeats(value) and value.kind in (Kind.POINTWISE, Kind.MOVEMENT, Kind.REDUCE):
            # The other anchors are evaluated only once.
            unsteady.add(value)
        if "channels_last" in value.attrs:
            reads.update(read for arg in value.args for read in _stored(value, arg))
        if value.op in GROUPED:
            reads.update(_stored(value, value.args[2]))
        if value.op == "scatter_add" and _looks_up_like(value.args[2], value):
            reads.update(_stored(value, value.args[2]))
        if value.op in EXTREMES or (_repeats(value) and not extreme.isdisjoint(_floats(value))):
            extreme.add(value)
        elif value.op in COMPARISONS and len(_floats(value)) == 2 and not extreme.isdisjoint(value.args):
            compared.add(value)
        elif value.kind is Kind.POINTWISE:
            reads.update((value, arg) for arg in value.args if _is_scattered_table(arg, value))
    for value in reversed(values):
        for arg in _floats(value) if value in compared else ():
            if _repeats(arg) and arg not in halves:
                compared.add(arg)
            elif arg in unsteady or arg in halves:
                reads.add((value, arg))
    ranked = {value.args[0] for value in values if _ranks(value)}
    for value in reversed(values):
        if value in ranked and _repeats(value) and value not in halves:
            ranked.update(_floats(value))
    rounded = {x for x in ranked & (unsteady | halves) if x in halves or not _repeats(x)}
    stored = (
        rounded
        | _awaited_totals(values)
        | {x for x in values if _has_uneven_rows(x) or _has_constant_rows(x)}
    )
    return reads | {(value, arg) for value in values for arg in _floats(value) if arg in stored}


def _awaited_totals(values: Sequence[Value]) -> set[Value]:
    """The sums with a product that a barrier waits for."""
    awaited: set[Value] = set()
    for value in reversed(values):
        if value.op == "barrier":
            awaited.add(value.args[1])
        if value in awaited and value.op in ("barrier", "reshape", "slice"):
            awaited.add(value.args[0])
    return {x for x in awaited if x.op == "add" and x.args[1].op == "matmul"}


def _has_uneven_rows(value: Value) -> bool:
    if value.op != "reshape" or len(value.shape) != 2 or not is_half(value.dtype):
        return False
    (part,) = value.args
    if part.op != "slice" or len(part.shape) != 3 or part.shape[2] != value.shape[1]:
        return False
    return part.shape[0] > 1 and 1 < part.shape[1] < part.args[0].shape[1]


def _has_constant_rows(value: Value) -> bool:
    if value.op != "concat" or value.attrs["axis"] or not is_half(value.dtype):
        return False
    ends = [value.args[0], value.args[-1]]
    for n in range(len(ends)):
        while ends[n].op in ("cast", "reshape", "broadcast_to"):
            ends[n] = ends[n].args[0]
    return any(x.op == "full" for x in ends)


def _looks_up_like(rows: Value, table: Value) -> bool:
    """Whether a kernel that computed the rows might look them up in a slot of the table's type."""
    free = reachable([rows], lambda x: x.args if x.kind in (Kind.POINTWISE, Kind.MOVEMENT) else ())
    return any(x.op == "take" and x.args[0].op == "slot" and x.args[0].type == table.type for x in free)


def _ranks(value: Value) -> bool:
    return value.op == "sort_key" or (value.op == "running" and value.attrs["reduction"] in EXTREMES)


def _stored(user: Value, operand: Value) -> list[tuple[Value, Value]]:
    """The read that makes an operand plain memory, if it is not that already."""
    while operand.op == "reshape":
        user, operand = operand, operand.args[0]
    return [(user, operand)] if operand.kind in (Kind.POINTWISE, Kind.MOVEMENT) else []


def _is_scattered_table(operand: Value, user: Value) -> bool:
    moves_last = operand.op == "transpose" and operand.attrs["axes"][-1] != len(operand.shape) - 1
    return moves_last and user.type.size >= OFTEN * operand.type.size


def _repeats(value: Value) -> bool:
    """Whether every evaluation gives the same bits for the same operands."""
    return value.op in REPEATABLE or (value.kind is Kind.MOVEMENT and value.op != "overlaps")


def _floats(value: Value) -> list[Value]:
    args = value.args[:1] if value.op == "barrier" else value.args
    return [arg for arg in args if arg.dtype not in ("int32", "bool") and arg.kind is not Kind.GENERATOR]
