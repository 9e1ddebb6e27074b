"""Finds the fast form in what people write. It runs before autodiff, so the gradients gain it too."""

from collections.abc import Callable, Mapping

from ...ir.copier import Copier
from ...ir.ops.full_precision import FULL
from ...ir.program import IRModule, Program, Value, read
from ..context import PassContext
from .fused_attention import WIDEST_HEAD, fused_attention
from .lean_attention import lean_attention
from .norms import deviation, division_by_root
from .rotary import rotary_by_halves, rotary_by_turning
from .search import Search, settled_check

Rule = Callable[[Search, Value], Value | None]

# By the operator at which a pattern ends. A rule gives what stands for that value, or None.
_RULES: Mapping[str, Rule] = {
    "matmul": fused_attention,
    "attention": lean_attention,
    "add": rotary_by_turning,
    "concat": rotary_by_halves,
    "sqrt": deviation,
    "rsqrt": deviation,
    "div": division_by_root,
    "max": settled_check,
}


def patterns(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    search = Search(program)
    found = _matches(search, _RULES)
    if context.spec.tensor_cores and context.precision.name != "fp32":
        _note_slow_attention(search, context.precision.is_half)
    context.record.rules.update(search.fired)
    context.record.missed += search.missed
    return _replaced(program, found) if found else ir_module


def with_fused_draws(ir_module: IRModule) -> IRModule:
    """Only what changes the numbers that a program gives: fused attention draws its dropout otherwise."""
    program = read(ir_module)
    search = Search(program)
    found = _matches(search, {"matmul": fused_attention})
    found = {value: new for value, new in found.items() if value in search.redrawn}
    return _replaced(program, found) if found else ir_module


def _note_slow_attention(search: Search, in_halves: bool) -> None:
    for y in (*search.program.values, *search.b.values):
        if y.op == "attention" and FULL not in y.attrs:
            if not in_halves:
                search.miss(y, "attention gets no tensor cores: they take it only in bf16 or fp16")
            elif max(x.shape[3] for x in y.args[:3]) > WIDEST_HEAD:
                search.miss(y, f"attention gets no tensor cores: its heads are wider than {WIDEST_HEAD}")


def _matches(search: Search, rules: Mapping[str, Rule]) -> dict[Value, Value]:
    found = {}
    for value in search.program.values:
        search.b.origin = value.origin
        if value.op in rules and (new := rules[value.op](search, value)):
            found[value] = new
    return found


def _replaced(program: Program, found: Mapping[Value, Value]) -> IRModule:
    b = Copier(program)

    def copy_of(draft: Value) -> Value:
        if draft not in b.copies:
            b.copies[draft] = b.copy(draft, {arg: copy_of(arg) for arg in draft.args})
        return b.copies[draft]

    return b.finish(b.run(lambda value: copy_of(found[value]) if value in found else None))
