"""The oracle: runs an IRModule, at any stage after autodiff, in NumPy with float64."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .body import operand_slot, result_slot
from .dtypes import is_half, rounded
from .kernel import Kernel
from .ops import OPS, Kind
from .ops.base import RESULT
from .ops.loops import stack_type
from .ops.sweeps import Cutting
from .program import IRModule, Program, Value, read


def _widen(array: Any, dtype: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        if is_half(dtype):
            return rounded(array, dtype).astype("float64")
        return np.asarray(array, "float64" if dtype == "float32" else dtype)


def _apply(op: str, operands: Sequence[np.ndarray], attrs: Mapping[str, Any], dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _widen((_sweep if op == "sweep" else OPS[op].reference)(*operands, **attrs), dtype)


def _sweep(*operands: np.ndarray, result: int = 0, **attrs: Any) -> np.ndarray:
    whole = run(attrs["body"].module, {operand_slot(n): x for n, x in enumerate(operands)})[
        result_slot(result)
    ]
    return Cutting.of(whole.shape, attrs).summarised(whole, attrs["summaries"][result])


def run_loop(operands: Sequence[np.ndarray], attrs: Mapping[str, Any]) -> list[np.ndarray]:
    program, trips, carries = read(attrs["body"].module), attrs["trips"], attrs["carries"]
    given, types = {operand_slot(n): x for n, x in enumerate(operands)}, attrs["body"].types[carries:]
    sequences = {slot: given[slot] for slot in list(given)[carries : carries + attrs["sequences"]]}
    stacks = [
        _widen(np.zeros(stack_type(row, trips, attrs.get("alignment", 0)).shape), row.dtype) for row in types
    ]
    for trip in range(trips)[:: -1 if attrs["reverse"] else 1]:
        for slot, x in program.slots.items():
            if slot in sequences:
                given[slot] = sequences[slot].reshape(trips, -1)[trip, : x.type.size]
        arrays = trace(program, given)
        made = [arrays[x] for x in program.results.values()]
        given |= {operand_slot(n): made[n] for n in range(carries)}
        for stack, row in zip(stacks, made[carries:], strict=True):
            stack.reshape(trips, -1)[trip, : row.size] = row.reshape(-1)
    return [*made[:carries], *stacks]


def run_kernel(kernel: Kernel, inputs: Sequence[Any]) -> list[np.ndarray]:
    values = [_widen(array, node.type.dtype) for array, node in zip(inputs, kernel.nodes, strict=False)]
    if kernel.kind is Kind.LOOP:
        return run_loop(values, kernel.nodes[-1].attr)
    for node in kernel.nodes[kernel.inputs :]:
        values.append(_apply(node.op, [values[arg] for arg in node.args], node.attr, node.type.dtype))
    return [values[n] for n in kernel.outputs]


def trace(program: Program, slots: Mapping[str, Any]) -> dict[Value, np.ndarray]:
    """Every value of the program, given the slots that it reads."""
    arrays: dict[Value, np.ndarray] = {}
    outputs: list[np.ndarray] = []
    loops: dict[Hashable, list[np.ndarray]] = {}
    for value in program.values:
        operands = [arrays[arg] for arg in value.args]
        if value.op == "slot":
            arrays[value] = _widen(slots[value.attrs["slot"]], value.dtype).reshape(value.shape)
        elif value.op == "fused":
            if value.attrs["output"] == 0:
                outputs = run_kernel(value.attrs["kernel"], operands)
            arrays[value] = outputs[value.attrs["output"]]
        elif value.op == "scan":
            if value.call not in loops:
                loops[value.call] = run_loop(operands, value.attrs)
            arrays[value] = loops[value.call][value.attrs.get(RESULT, 0)]
        else:
            arrays[value] = _apply(value.op, operands, value.attrs, value.dtype)
    return arrays


def run(ir_module: IRModule, slots: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The new contents of the slots that the IRModule writes."""
    program = read(ir_module)
    arrays = trace(program, slots)
    return {slot: arrays[value] for slot, value in program.results.items()}
