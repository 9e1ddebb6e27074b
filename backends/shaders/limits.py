"""Refuses a launch that an adapter could not run rightly."""

from ...ir.device import DeviceSpec
from ...ir.kernel import Launch
from ...ir.support.errors import DeviceError
from ...ir.types import ceil_div
from ..gpu.block import THREADS
from ..gpu.launch import DeviceFunction


def check_limits(launch: Launch, made: DeviceFunction, spec: DeviceSpec) -> None:
    largest = max(type.nbytes for kernel in launch for type in kernel.operands)
    # The driver may zero shared memory in a loop of its own.
    zeroing = ceil_div(made.shared_bytes, 4 * THREADS) + 1 if made.shared_bytes else 0
    demands = [
        (largest, spec.max_buffer_bytes, "bytes in one buffer"),
        (len(made.arguments), spec.max_operands, "buffers"),
        (made.shared_bytes, spec.shared_bytes, "bytes of shared memory"),
        (made.blocks, spec.max_grid**2, "blocks"),
        (made.iterations + zeroing, spec.max_iterations, "loop iterations in one thread"),
    ]
    for needed, limit, what in demands:
        if 0 < limit < needed:
            advice = ": it would end the loops early; Mesa 26 does not" if "loop" in what else ""
            raise DeviceError(
                f"the {launch[0].name} kernel for {launch[0].domain} needs {needed:,} {what}, "
                f"past the limit of {limit:,} on {spec.name}{advice}"
            )
