"""Makes a program that meets a fault, such as an id out of range, leave all state as it found it.

The fault slot stays set until the host has seen it, so the steps queued behind change nothing either.
A program whose ids come straight from its inputs has no fault slot, since the host has checked them.
"""

from ...ir.copier import Copier
from ...ir.program import Builder, IRModule, Value, read
from ...ir.state import slots
from ..context import PassContext
from ..distributed.buckets import COUNTS, Buckets


def guard(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    passing = context.update.passing if context.update else ()
    state = [slot for slot in program.results if _is_state(slot) and slot not in passing]
    if slots.FAULT not in program.results or not state:
        return ir_module
    b = Copier(program)
    results = b.run()
    b.origin = results[slots.FAULT].origin
    if context.sharing:
        results[slots.FAULT] = _of_any_rank(b, results[slots.FAULT])
    clean = b.emit("equal", results[slots.FAULT], 0)
    for slot in state:
        new = results[slot]
        b.origin = new.origin
        results[slot] = b.emit("where", clean, new, b.slot(slot, new.type))
    return b.finish(results)


def _is_state(slot: str) -> bool:
    answers = slots.OUTPUTS, slots.GRADIENTS
    return slot != slots.FAULT and not slot.startswith(answers)


def _of_any_rank(b: Builder, code: Value) -> Value:
    clean = b.emit("equal", code, 0)
    place = Buckets(COUNTS, first=1 << 19).place(code.type.nbytes)
    faulty = b.emit("all_reduce", b.emit("where", clean, 0.0, 1.0), **place)
    elsewhere = b.emit("and", clean, b.emit("greater", faulty, 0.0))
    return b.emit("where", elsewhere, slots.FAULT_ELSEWHERE, code)
