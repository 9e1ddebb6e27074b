"""The oracle: runs an IRModule, at any stage after autodiff, in NumPy with float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .dtypes import is_half, rounded
from .kernel import Kernel
from .ops import OPS
from .program import IRModule, Program, Value, read


def _widen(array: Any, dtype: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        if is_half(dtype):
            return rounded(array, dtype).astype("float64")
        return np.asarray(array, "float64" if dtype == "float32" else dtype)


def _apply(op: str, operands: Sequence[np.ndarray], attrs: Mapping[str, Any], dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _widen(OPS[op].reference(*operands, **attrs), dtype)


def run_kernel(kernel: Kernel, inputs: Sequence[Any]) -> list[np.ndarray]:
    values = [_widen(array, node.type.dtype) for array, node in zip(inputs, kernel.nodes, strict=False)]
    for node in kernel.nodes[kernel.inputs :]:
        values.append(_apply(node.op, [values[arg] for arg in node.args], node.attr, node.type.dtype))
    return [values[n] for n in kernel.outputs]


def trace(program: Program, slots: Mapping[str, Any]) -> dict[Value, np.ndarray]:
    """Every value of the program, given the slots that it reads."""
    arrays: dict[Value, np.ndarray] = {}
    outputs: list[np.ndarray] = []
    for value in program.values:
        operands = [arrays[arg] for arg in value.args]
        if value.op == "slot":
            arrays[value] = _widen(slots[value.attrs["slot"]], value.dtype).reshape(value.shape)
        elif value.op == "fused":
            if value.attrs["output"] == 0:
                outputs = run_kernel(value.attrs["kernel"], operands)
            arrays[value] = outputs[value.attrs["output"]]
        else:
            arrays[value] = _apply(value.op, operands, value.attrs, value.dtype)
    return arrays


def run(ir_module: IRModule, slots: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The new contents of the slots that the IRModule writes."""
    program = read(ir_module)
    arrays = trace(program, slots)
    return {slot: arrays[value] for slot, value in program.results.items()}
