"""Writes the extracted terms as an IRModule."""

from collections import Counter
from collections.abc import Mapping

from ...ir.program import Builder, IRModule, Value
from ...ir.types import Origin
from .folding import fold
from .reading import Operation, Term


def write(
    chosen: Mapping[int, tuple[Term, Operation]],
    origins: Mapping[int, Origin | None],
    results: Mapping[str, int],
) -> IRModule:
    """An e-class that the program did not have takes the origin of its first user."""
    uses = Counter(operand for term, _ in chosen.values() for operand in term.operands)
    uses.update(results.values())

    def operands_of(eclass: int) -> list[int]:
        term, operation = chosen[eclass]
        if operation.op != "concat":
            return list(term.operands)
        parts, pending = [], list(reversed(term.operands))
        while pending:
            part = pending.pop()
            inner, meaning = chosen[part]
            if (meaning.op, meaning.attrs) == ("concat", operation.attrs) and uses[part] == 1:
                pending += reversed(inner.operands)
            else:
                parts.append(part)
        return parts

    b = Builder()
    made: dict[int, Value] = {}
    for first in (eclass for eclass in chosen if eclass in origins):
        stack = [(first, origins[first])]
        while stack:
            eclass, origin = stack[-1]
            operands = [] if eclass in made else operands_of(eclass)
            waiting = [(each, origins.get(each) or origin) for each in reversed(operands) if each not in made]
            if waiting:
                stack += waiting
                continue
            stack.pop()
            if eclass not in made:
                b.origin = origin
                made[eclass] = _emit(b, chosen[eclass][1], [made[each] for each in operands])
    return b.finish({slot: made[eclass] for slot, eclass in results.items()})


def _emit(b: Builder, operation: Operation, args: list[Value]) -> Value:
    op, attrs = operation.op, dict(operation.attrs)
    if op == "slot":
        return b.slot(attrs["slot"], operation.type)
    if operation.factor is not None:
        args.append(b.full(operation.factor))
    folded = fold(op, args, attrs, operation.type)
    return b.emit(folded[0], **folded[1]) if folded else b.emit(op, *args, **attrs)
