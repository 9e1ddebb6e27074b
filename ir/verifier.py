"""The checks that an IRModule passes after every pass."""

from enum import IntEnum

from tvm import relax

from . import encoding
from .ops import Kind
from .program import IRModule, Program, Value, read
from .support.errors import CompileError, ShapeError


class Stage(IntEnum):
    """How far an IRModule has come. Each stage adds rules to those before it."""

    LOWERED = 0
    DIFFERENTIATED = 1  # no markers
    FUSED = 2  # only slots, constants, collectives and calls of legal kernels


def verify(ir_module: IRModule, stage: Stage, after: str) -> Program:
    """The decoded IRModule, or a CompileError that blames the pass `after`."""
    try:
        _check_form(ir_module)
        program = read(ir_module)
        for value in program.values:
            _check_value(value, stage)
        _check_results(program, stage)
        if stage >= Stage.FUSED:
            _check_collectives(program)
        for kernel in {value.attrs["kernel"] for value in program.values if value.op == "fused"}:
            kernel.verify()
    except (CompileError, ShapeError) as error:
        raise CompileError(f"the module is broken after {after}: {error}") from error
    return program


def _check_form(ir_module: IRModule) -> None:
    try:
        relax.analysis.well_formed(ir_module, check_ty=False)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CompileError(f"Relax finds it ill-formed: {error}") from error


def _refuse(value: Value, problem: str) -> None:
    place = f", from {value.origin.file}:{value.origin.line}" if value.origin else ""
    raise CompileError(f"{value.var.name} ({value.op}{place}) {problem}")


def _check_value(value: Value, stage: Stage) -> None:
    if not value.checked:
        given, expected = value.var.ty, encoding.relax_type(value.type)
        if not given.same_as(expected) and given != expected:
            _refuse(value, f"is {given} in Relax, but {value.type} by the operator table")
        value.checked = True
    if value.op == "fused":
        kernel = value.attrs["kernel"]
        if stage < Stage.FUSED:
            _refuse(value, "is a kernel call before fusion")
        if (
            value.attrs["output"] == 0
            and tuple(x.type for x in value.args) != kernel.operands[: kernel.inputs]
        ):
            _refuse(value, "gives its kernel operands of the wrong types")
    elif value.kind is Kind.MARKER and stage >= Stage.DIFFERENTIATED:
        _refuse(value, "is a marker that autodiff should have removed")
    elif stage >= Stage.FUSED and value.kind not in (Kind.LEAF, Kind.COLLECTIVE):
        _refuse(value, "is outside every kernel")


def _check_collectives(program: Program) -> None:
    found = [value for value in program.values if value.op != "fused" and value.kind is Kind.COLLECTIVE]
    uses = program.uses()
    for value in found:
        if value.args[0].op != "fused" or uses[value.args[0]] > 1:
            _refuse(value, "would overwrite an operand that is not its own")


def _check_results(program: Program, stage: Stage) -> None:
    slots = program.slots
    if len(slots) != sum(value.op == "slot" for value in program.values):
        raise CompileError("two of its parameters name one slot")
    stored = set()
    for slot, value in program.results.items():
        if slot in slots and slots[slot].type != value.type:
            _refuse(value, f"is {value.type}, but is written to {slot!r}, which holds {slots[slot].type}")
        if stage >= Stage.FUSED and value is not slots.get(slot):
            if value.op not in ("fused", "all_gather") or value in stored:
                _refuse(value, f"is written to {slot!r} without a kernel output of its own")
            stored.add(value)
