"""A sequence of calls as one CUDA graph, in which only real dependencies order the kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ....ir.plan import TensorMap, dependencies
from ...runtime import HOST_STEP, Call
from .capture import capture_steps
from .driver import Context, as_in_13, checked

STAMP_BYTES = 16

# Some parameters of a kernel, by number, and the address that each is given.
Pointers = Sequence[tuple[int, int]]


class Replay:
    """With `overlap`, a kernel is launched while those before it still run, and waits for them itself.

    `stamps` is 0, or the address of STAMP_BYTES zeroed bytes for each call to note its times in.
    """

    def __init__(self, context: Context, calls: Sequence[Call], overlap: bool, stamps: int = 0) -> None:
        self._context, self._calls = context, tuple(calls)
        self._moved: dict[int, _Launch] = {}
        edges = [(a, b) for b, after in enumerate(dependencies([c.accesses for c in calls])) for a in after]
        with context:
            graph = checked(cu.cuGraphCreate(0))
            try:
                nodes = [
                    None
                    if call.code is HOST_STEP
                    else _add_kernel(graph, call, stamps and stamps + n * STAMP_BYTES)
                    for n, call in enumerate(calls)
                ]
                edges = capture_steps(graph, calls, nodes, edges)
                if edges:
                    sources, targets = ([nodes[edge[end]] for edge in edges] for end in (0, 1))
                    kinds = [_edge(overlap)] * len(edges)
                    checked(as_in_13("cuGraphAddDependencies")(graph, sources, targets, kinds, len(edges)))
                self._executable, self._nodes = checked(cu.cuGraphInstantiate(graph, 0)), nodes
            finally:
                context.release_with(self, cu.cuGraphDestroy, graph)
            context.release_with(self, cu.cuGraphExecDestroy, self._executable)

    def move(self, calls: Mapping[int, Pointers]) -> None:
        """From the next run on, some calls work on other memory. That must need no other order."""
        with self._context:
            for number, pointers in calls.items():
                if number not in self._moved:
                    self._moved[number] = _Launch(self._calls[number])
                node = self._moved[number].parameters(pointers)
                checked(cu.cuGraphExecKernelNodeSetParams(self._executable, self._nodes[number], node))

    def __call__(self) -> None:
        with self._context:
            checked(cu.cuGraphLaunch(self._executable, self._context.stream))


def _edge(overlap: bool) -> Any:
    edge = cu.CUgraphEdgeData()
    if overlap:
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    return edge


def _encode(map: TensorMap, address: int) -> Any:
    return checked(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(map.shape),
            address + map.offset,
            [cu.cuuint64_t(size) for size in map.shape],
            [cu.cuuint64_t(stride) for stride in map.strides],
            [cu.cuuint32_t(size) for size in map.box],
            [cu.cuuint32_t(1)] * len(map.shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


class _Launch:
    """A kernel node's parameters, and what they point to. The driver makes its own copy of all that."""

    def __init__(self, call: Call, stamps: int = 0) -> None:
        self._maps = call.code.tensor_maps
        self._encoded: dict[int, Any] = {}
        self._pointers = np.array(
            [*(each.memory.handle + each.offset for each in call.regions), stamps], "u8"
        )
        self._addresses = self._pointers.ctypes.data + 8 * np.arange(len(self._pointers), dtype="uint64")
        node = self._node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = call.function.handle, self._addresses.ctypes.data
        node.gridDimX, node.gridDimY, node.gridDimZ = call.code.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = call.code.threads, 1, 1
        node.sharedMemBytes = call.code.dynamic_shared_bytes

    def parameters(self, moved: Pointers = ()) -> Any:
        for parameter, pointer in moved:
            self._pointers[parameter] = pointer
        for each in self._maps:
            self._encoded[each.parameter] = _encode(each, int(self._pointers[each.parameter]))
            self._addresses[each.parameter] = self._encoded[each.parameter].getPtr()
        return self._node


def _add_kernel(graph: Any, call: Call, stamps: int) -> Any:
    launch = _Launch(call, stamps)
    return checked(cu.cuGraphAddKernelNode(graph, None, 0, launch.parameters()))
