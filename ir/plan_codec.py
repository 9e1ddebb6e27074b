"""A plan as JSON data, for plan caches, modules and ranks.

The names of the fields are those of the plan's classes. A module keeps only what running needs, and
deploy/module/forms.py pins those.
"""

from collections.abc import Callable
from typing import Any

from .plan import Buffer, Dispatch, ExecutionPlan, KernelCode, TensorMap
from .types import Origin, TensorType


def encode_plan(plan: ExecutionPlan, store: Callable[[bytes], str]) -> dict[str, Any]:
    """`store` keeps a blob, and gives its name."""
    return {
        "arenas": plan.arenas,
        "buffers": [vars(buffer) | {"bytes": buffer.type.nbytes} for buffer in plan.buffers],
        "constants": [{"buffer": index, "data": store(data)} for index, data in plan.constants.items()],
        "binaries": list(map(store, plan.binaries)),
        "kernels": list(map(encode_kernel, plan.kernels)),
        "dispatches": list(map(vars, plan.dispatches)),
        "tuning": plan.tuning,
    }


def decode_plan(plan: dict[str, Any], load: Callable[[str], bytes]) -> ExecutionPlan:
    return ExecutionPlan(
        buffers=tuple(map(_buffer, plan["buffers"])),
        arenas=tuple(plan["arenas"]),
        constants={each["buffer"]: load(each["data"]) for each in plan["constants"]},
        binaries=tuple(map(load, plan["binaries"])),
        kernels=tuple(map(decode_kernel, plan["kernels"])),
        dispatches=tuple(
            Dispatch(**_fields(each, origins=tuple(map(Origin._make, each.get("origins", ())))))
            for each in plan["dispatches"]
        ),
        tuning=dict(plan.get("tuning", ())),
    )


def _buffer(record: dict[str, Any]) -> Buffer:
    """Without its type, a buffer is only so many words."""
    shape, dtype = record.get("type") or ((record["bytes"] // 4,), "int32")
    return Buffer(TensorType(tuple(shape), dtype), record["slot"], record["arena"], record["offset"])


def encode_kernel(code: KernelCode) -> dict[str, Any]:
    return vars(code) | {"tensor_maps": [each._asdict() for each in code.tensor_maps]}


def decode_kernel(record: dict[str, Any]) -> KernelCode:
    maps = tuple(TensorMap(**_fields(each)) for each in record["tensor_maps"])
    return KernelCode(**_fields(record, tensor_maps=maps))


def _fields(record: dict[str, Any], **decoded: Any) -> dict[str, Any]:
    return {name: _tuples(value) for name, value in record.items() if name not in decoded} | decoded


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
