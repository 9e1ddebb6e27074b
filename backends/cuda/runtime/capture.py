"""Putting what another library queues on a stream, such as NCCL's kernels, into a graph of our kernels."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from ...runtime import HOST_STEP, Call
from .driver import as_in_13, checked

Edges = list[tuple[int, int]]

# A finalizer may free memory at any moment, and the stricter modes would end the capture for that.
_MODE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_REPLACE = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES.value


def capture_steps(graph: Any, calls: Sequence[Call], nodes: Sequence[Any], edges: Edges) -> Edges:
    """Adds the host steps, which are QueuedSteps, to the kernels in `nodes`. It gives the edges left to add.

    The steps form a chain, so that every rank runs them in one order. Their edges are never programmatic,
    since their kernels do not wait for their operands as ours do.
    """
    steps = {n: call.function for n, call in enumerate(calls) if call.code is HOST_STEP}
    if not steps:
        return edges
    before = [[nodes[a] for a, b in edges if b == n and a not in steps] for n in steps]
    for n, last in zip(steps, _capture(graph, list(steps.values()), before), strict=True):
        end = checked(cu.cuGraphAddEmptyNode(graph, last, len(last)))
        if after := [nodes[b] for a, b in edges if a == n and b not in steps]:
            checked(as_in_13("cuGraphAddDependencies")(graph, [end] * len(after), after, None, len(after)))
    return [(a, b) for a, b in edges if a not in steps and b not in steps]


def _capture(graph: Any, steps: Sequence[Any], before: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """The last nodes of each step. It is one capture, as NCCL orders its work on the host only within one."""
    stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    ends: list[list[Any]] = [[]]
    depend_on = as_in_13("cuStreamUpdateCaptureDependencies")
    try:
        checked(cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, _MODE))
        try:
            for step, kernels in zip(steps, before, strict=True):
                first = list({int(node): node for node in (*ends[-1], *kernels)}.values())
                checked(depend_on(stream, first, None, len(first), _REPLACE))
                step.queue(stream)
                ends.append(list(checked(cu.cuStreamGetCaptureInfo(stream))[3]))
        finally:
            ended = cu.cuStreamEndCapture(stream)
        checked(ended)
    finally:
        cu.cuStreamDestroy(stream)
    return ends[1:]
