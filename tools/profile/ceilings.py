"""The most bytes and flops that a device gets through, to hold a kernel's against."""

import numpy as np

from ...backends.runtime import Ceilings, Device
from ...frontend.graph import Graph
from ...train.build.sessions import build_inference_session
from ...train.session import Session, engine_of

_PROBE_US = 10_000
_MOST_PROBE_BYTES = 256 * 2**20
_PROBE_RUNS = 7


def ceilings_of(session: Session) -> Ceilings:
    """The peaks that the driver states, or where it states none, what large kernels reach."""
    device = engine_of(session).device
    return device.peaks() or _measure(session, device)


def _measure(beside: Session, device: Device) -> Ceilings:
    """The cost model's rates only size the kernels."""
    spec = device.spec
    side = 256 * max(1, round((spec.flops_per_us * _PROBE_US / 2) ** (1 / 3) / 256))
    room = min(spec.max_buffer_bytes, device.free_bytes() // 8, _MOST_PROBE_BYTES)
    mebibytes = max(1, int(min(spec.bytes_per_us * _PROBE_US / 2, room)) >> 20)
    product, stream = Graph(), Graph()
    product.set_outputs([product.input("a", [side, side]) @ product.input("b", [side, side])])
    stream.set_outputs([stream.input("a", [mebibytes << 18]) + 1.0])
    half = "fp16" if spec.matrices and not spec.matrix_for("bfloat16") else "bf16"
    return Ceilings(
        2 * mebibytes * 2**20 / _quickest_us(stream, beside),
        2 * side**3 / _quickest_us(product, beside),
        f"measured now, on one pass over {mebibytes} MiB and on a {side} x {side} x {side} matmul",
        2 * side**3 / _quickest_us(product, beside, half) if spec.tensor_cores else 0.0,
    )


def _quickest_us(graph: Graph, beside: Session, precision: str = "fp32") -> float:
    with build_inference_session(graph, share=beside, precision=precision) as session:
        # Memory that was never written may all be one page of zeros.
        session.step({name: np.ones(tensor.shape, "float32") for name, tensor in graph.inputs.items()})
        engine = engine_of(session)
        (bound,) = engine.bound.values()
        timed = engine.device.record_timed(bound.replay.calls)
        return min(int(np.ptp(timed()())) for _ in range(_PROBE_RUNS)) / 1e3
