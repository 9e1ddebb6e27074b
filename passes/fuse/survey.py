"""What the fusion rules need to know of each value: its place in the order, and whether to ever store it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.dtypes import is_half
from ...ir.ops import ANCHORS, Kind
from ...ir.ops.gather import LOOKUPS
from ...ir.program import Program, Value
from ...ir.state import slots
from ...ir.types import Shape, with_rank
from .pinning import pinned_reads

VIEWS = ("reshape", "transpose", "slice", "broadcast_to")
MAX_EXPRESSION = 32  # evaluations in an expression that has no storable value inside
MAX_SCALAR = 48  # operators in a scalar that every kernel computes for itself
MAX_SCALAR_LOADS = 4
SHORT_SCALAR = 8
LARGE_BYTES = 4 * 2**20  # from which a value's memory counts for more than its arithmetic

UNIFORM = "uniform"


class Operand(NamedTuple):
    """`map` names the index map through which it is read: None for the user's own order, or UNIFORM."""

    value: Value
    position: int
    map: Hashable


@dataclass
class Survey:
    """order      the values, less generators, sorted by how many anchors lie on the longest path to them
    level      that number
    home       the last anchor that a value is or depends on
    operands   less generators; for a scalar, the memory that it comes from
    scalars    the operators behind each single number that depends on leaves alone
    transient  values that are never worth storing
    settled    long scalars that the program stores anyway, and that other kernels therefore read back
    pinned     for a value that must be rounded only once, the users that have to load it
    extent     the evaluations that make a value from storable ones, and how many of those are no leaves
    """

    order: list[Value] = field(default_factory=list)
    level: dict[Value, int] = field(default_factory=dict)
    home: dict[Value, Value | None] = field(default_factory=dict)
    operands: dict[Value, list[Operand]] = field(default_factory=dict)
    scalars: dict[Value, set[Value]] = field(default_factory=dict)
    transient: set[Value] = field(default_factory=set)
    settled: set[Value] = field(default_factory=set)
    pinned: dict[Value, set[Value]] = field(default_factory=dict)
    extent: dict[Value, tuple[int, int]] = field(default_factory=dict)


def survey(program: Program, max_loads: int) -> Survey:
    found = Survey()
    values = [value for value in program.values if value.kind is not Kind.GENERATOR]
    results = set(program.results.values())
    _sort(found, values)
    for user, operand in pinned_reads(values):
        found.pinned.setdefault(operand, set()).add(user)
    for value in values:
        _find_operands(found, value, results)
    _find_transients(found, results)
    while _bound_expressions(found, max_loads):
        pass
    return found


def spread_map(rows: Shape, shape: Shape) -> Hashable:
    return "broadcast_to", with_rank(rows, len(shape)), shape


def _sort(found: Survey, values: list[Value]) -> None:
    """Each anchor comes as early as it can, followed by all that it completes.

    A kernel can then load whatever does not depend on it, short of work on a longer path. What an exchange
    among ranks delivers comes after all that does not need it, so no kernel lies on both sides of one.
    So does a gradient that the caller gives after the forward pass.
    """
    rank: dict[Value | None, tuple[int, int]] = {None: (0, -1)}
    for number, value in enumerate(values):
        home = max((found.home.get(arg) for arg in value.args), key=rank.__getitem__, default=None)
        if value.kind in ANCHORS:
            rank[value] = rank[home][0] + 1, number
            home = value
        elif turn := value.attrs.get("turn") or value.attrs.get("slot", "").startswith(slots.INCOMING):
            rank[value] = turn * len(values), number
            home = value
        found.home[value], found.level[value] = home, rank[home][0]
    found.order = sorted(values, key=lambda value: rank[found.home[value]])


def _find_operands(found: Survey, value: Value, results: set[Value]) -> None:
    args = [(n, arg) for n, arg in enumerate(value.args) if arg.kind is not Kind.GENERATOR]
    may_be_scalar = value.kind in (Kind.POINTWISE, Kind.MOVEMENT) and value.type.size == 1
    if may_be_scalar and all(arg in found.scalars or arg.kind is Kind.LEAF for _, arg in args):
        behind = {value}
        loads: dict[Operand, None] = {}
        for _, arg in args:
            if arg.kind is Kind.LEAF or arg in found.settled:
                loads[Operand(arg, -1, UNIFORM)] = None
            else:
                behind |= found.scalars[arg]
                loads.update(dict.fromkeys(found.operands[arg]))
        if len(behind) <= MAX_SCALAR and len(loads) <= MAX_SCALAR_LOADS:
            found.scalars[value], found.operands[value] = behind, list(loads)
            # A lookup is one load after another, which takes as long as much arithmetic.
            is_long = len(behind) > SHORT_SCALAR or any(each.op in LOOKUPS for each in behind)
            if (value in results and is_long) or value in found.pinned:
                found.settled.add(value)
            return
    found.operands[value] = [Operand(arg, n, _index_map(value, n)) for n, arg in args]


def _index_map(value: Value, position: int) -> Hashable:
    arg = value.args[position]
    if value.kind is Kind.REDUCE or value.op == "reshape":
        return None
    if value.kind is Kind.POINTWISE or value.op == "broadcast_to":
        return None if arg.type.size == value.type.size else spread_map(arg.shape, value.shape)
    if value.op in LOOKUPS and position == 0:
        # Equal shapes do not make two gathers read the same elements.
        return value.op, value.args[1], value.attrs["axis"], arg.shape
    return value.op, position, tuple(sorted(value.attrs.items())), tuple(each.shape for each in value.args)


def _find_transients(found: Survey, results: set[Value]) -> None:
    users: dict[Value, set[Value]] = {value: set() for value in found.order}
    mapped: set[Value] = set()
    for value in found.order:
        for operand in found.operands[value]:
            users[operand.value].add(value)
            if operand.map is not None:
                mapped.add(operand.value)
    of_one_half = _functions_of_one_half(found)
    inner: set[Value] = set()
    unfolded: set[Value] = set()
    for value in reversed(found.order):
        if value.kind not in (Kind.POINTWISE, Kind.MOVEMENT) or value in results or value in found.pinned:
            continue
        if value.op == "reshape" and value in mapped:
            mapped.update(value.args)
        # A half is worth storing even for one user, and widening it again never is.
        widens = value.op == "cast" and is_half(value.args[0].dtype)
        if len(users[value]) == 1 and not is_half(value.dtype):
            (user,) = users[value]
            # Storing the user instead must be possible, and no worse.
            continues = user.kind is Kind.POINTWISE or (
                user.op == "reshape" and (user in inner or user in results)
            )
            together = found.home[value] in (None, found.home[user]) or value.kind is Kind.MOVEMENT
            together = together or value in of_one_half
            if user.kind is Kind.REDUCE or (continues and together and user.type.size == value.type.size):
                inner.add(value)
            # An image's windows, and their gradient, are several times as large as what they are made of.
            if user.op == "overlaps" or (user.op == "transpose" and user in unfolded):
                unfolded.add(value)
        is_view = value.op in (*VIEWS, "windows", "overlaps") or value in unfolded
        # Each reader makes it again from half the bytes, and only the half lasts until the backward pass.
        remade = value in of_one_half and value not in mapped and value.type.nbytes >= LARGE_BYTES
        if value in inner or widens or is_view or remade or value in found.scalars:
            found.transient.add(value)


def _functions_of_one_half(found: Survey) -> dict[Value, Value]:
    """The float32 values made element by element from a single half, which is the smaller to keep."""
    halves: dict[Value, Value] = {}
    for value in found.order:
        if value.dtype == "float32" and (value.kind is Kind.POINTWISE or value.op == "reshape"):
            whole = (x for x, _, map in found.operands[value] if map is None)
            sources = {halves.get(x, x) for x in whole}
            if len(sources) == 1 and is_half((source := sources.pop()).dtype):
                halves[value] = source
    return halves


def _bound_expressions(found: Survey, max_loads: int) -> bool:
    """Makes values storable until each expression fits a kernel. Says whether that changed anything."""
    sizes: dict[Value, int] = {}
    loads: dict[Value, set[Hashable]] = {}
    branches: dict[Value, int] = {}
    before = len(found.transient)
    for value in found.order:
        operands = found.operands[value]
        while True:
            inlined = [operand.value for operand in operands if operand.value in found.transient]
            sizes[value] = 1 + sum(sizes[each] for each in inlined)
            loads[value] = set()
            for each, _, map in operands:
                for load in loads[each] if each in found.transient else (each,):
                    keeps = map is None or (isinstance(load, tuple) and load[0] == UNIFORM)
                    loads[value].add(load if keeps else (map, load))
            if len(loads[value]) > max_loads and inlined:
                found.transient.remove(max(inlined, key=lambda each: len(loads[each])))
            elif sizes[value] > MAX_EXPRESSION + len(operands):
                found.transient.remove(max(inlined, key=sizes.__getitem__))
            else:
                break
        computed = (operand.value for operand in operands if operand.value.kind is not Kind.LEAF)
        branches[value] = sum(branches[each] if each in found.transient else 1 for each in computed)
        found.extent[value] = sizes[value], max(1, min(branches[value], len(loads[value])))
    return len(found.transient) < before
