"""Where a trip ends in a small product, leaves that to the next trip, whose arithmetic is then its epilogue.

A recurrent layer's backward pass has this form. The product's operand becomes a carry, and the first trip
takes the carries' starts in place of its result.
"""

from collections.abc import Collection, Mapping

from ...ir.dtypes import is_half
from ...ir.loops import OpenedLoop
from ...ir.ops import ANCHORS
from ...ir.program import Value
from ...ir.short_products import ShortProduct


def rotated(loop: OpenedLoop, used: Collection[int]) -> list[Value | None]:
    """What stands for each of the call's results, of those that are `used`."""
    b, carries, origin = loop.b, len(loop.starts), loop.b.origin
    finals = [loop.made[n] for n in sorted(used) if n < carries]
    stacked = [loop.made[n] for n in sorted(used) if n >= carries]
    inside = dict.fromkeys(loop.needed([*finals, *stacked]))
    tail = _tail(loop, inside)
    if not tail or loop.trips == 1 or not tail.keys().isdisjoint(stacked):
        return loop.closed_again(used)

    def after(handed: Mapping[Value, Value]) -> dict[Value, Value]:
        made = dict(handed)
        for x in tail:
            made[x] = b.copy(x, {arg: made.get(arg, arg) for arg in x.args})
        return made

    late = {x: y for x, y in loop.nexts.items() if x in inside and y in tail}
    read = dict.fromkeys(arg for x in tail for arg in x.args if arg in inside and arg not in tail)
    handed = {x: loop.carry(b.full(0, x.shape, x.dtype)) for x in read}
    first = loop.trips - 1 if loop.reverse else 0
    is_first = loop.row(b.emit("equal", b.emit("iota", shape=(loop.trips,)), first))
    made = after(handed)
    same = {x: b.emit("where", is_first, loop.starts[x], made[y]) for x, y in late.items()}
    for x in inside:
        if x.args and x not in tail:
            same[x] = b.copy(x, {arg: same.get(arg, arg) for arg in x.args})
    loop.nexts = {x: same.get(y, y) for x, y in loop.nexts.items()}
    loop.nexts |= {carry: same.get(x, x) for x, carry in handed.items()}
    b.origin, ending = origin, [x for x in finals if x in late]
    kept = [*(x for x in finals if x not in late), *(handed.values() if ending else ())]
    last, stacks = loop.close(kept, (same.get(x, x) for x in stacked))
    if ending:
        made = after({x: last[carry] for x, carry in handed.items()})
        last |= {x: made[late[x]] for x in ending}
    return [last.get(x) if n < carries else stacks.get(same.get(x, x)) for n, x in enumerate(loop.made)]


def _tail(loop: OpenedLoop, inside: Mapping[Value, None]) -> dict[Value, None]:
    """The only product and what follows it, if it is small and waits for arithmetic."""
    anchors = [x for x in inside if x.kind in ANCHORS]
    if len(anchors) != 1 or anchors[0].op != "matmul" or len(anchors[0].shape) != 2:
        return {}
    (product,), (left, right) = anchors, anchors[0].args
    if not is_half(left.dtype) or left in loop.starts or right in inside:
        return {}
    tail = {product: None}
    for x in inside:
        if not tail.keys().isdisjoint(x.args):
            tail[x] = None
    rows, columns = product.shape
    return tail if ShortProduct(rows, columns, 1, left.shape[1]).tiles() else {}
