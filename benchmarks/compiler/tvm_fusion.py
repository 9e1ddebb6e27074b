"""The groups that TVM's own FuseOps chooses, as a stand-in for our fusion pass. The templates stay ours."""

from collections.abc import Iterator
from typing import Any

from tvm import relax, tirx

from gradkiln.ir import encoding
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import Program, Value, read
from gradkiln.passes.context import PassContext
from gradkiln.passes.fuse.emit import Group, emit
from gradkiln.passes.fuse.prepare import prepare

# TVM's OpPatternKind.
ELEMENTWISE, BROADCAST, INJECTIVE, REDUCE, TAKES_EPILOGUE, OPAQUE = 0, 1, 2, 3, 4, 8
PATTERNS = {Kind.MOVEMENT: INJECTIVE, Kind.REDUCE: REDUCE, Kind.CONTRACTION: TAKES_EPILOGUE}


def _pattern(value: Value) -> int:
    if value.kind is Kind.POINTWISE:
        return ELEMENTWISE if all(arg.shape == value.shape for arg in value.args) else BROADCAST
    return PATTERNS.get(value.kind, OPAQUE)


def _skeleton(program: Program, computed: list[Value]) -> Any:
    """FuseOps reads only shapes and patterns, so operator n calls an empty function `op{n}` that has its."""
    b = relax.BlockBuilder()
    leaves = (value for value in program.values if value.kind is Kind.LEAF)
    variables = {value: relax.Var("leaf", encoding.relax_type(value.type)) for value in leaves}
    with b.function("main", list(variables.values())):
        with b.dataflow():
            for n, value in enumerate(computed):
                empty = tirx.PrimFunc([], tirx.Evaluate(n)).with_attr("op_pattern", _pattern(value))
                args = [variables[arg] for arg in value.args if arg.kind is not Kind.GENERATOR]
                call = relax.call_tir(b.add_func(empty, f"op{n}"), args, encoding.relax_type(value.type))
                variables[value] = b.emit(call)
            results = [b.emit_output(variables[value]) for value in program.results.values()]
        b.emit_func_output(results)
    return b.get()


def _operators(module: Any, name: str) -> Iterator[list[int]]:
    """For each call in a function, the numbers of the operators that it runs."""
    for block in module[name].body.blocks:
        for call in (each.value for each in block.bindings if isinstance(each.value, relax.Call)):
            if isinstance(call.op, relax.GlobalVar):
                yield [n for inner in _operators(module, call.op.name_hint) for n in inner]
            else:
                yield [int(call.args[0].name_hint.removeprefix("op"))]


def fuse_ops(module: Any, context: PassContext) -> Any:
    program = prepare(read(module), context.spec)
    computed = [value for value in program.values if value.kind not in (Kind.LEAF, Kind.GENERATOR)]
    fused = relax.transform.FuseOps()(_skeleton(program, computed))
    # Only a group's last operator is used outside it.
    groups = sorted(map(sorted, _operators(fused, "main")), key=lambda numbers: numbers[-1])
    bodies = ([computed[n] for n in numbers] for numbers in groups)
    return emit(program, (Group(set(body), {body[-1]: body[-1]}) for body in bodies))
