"""Running a CUDA module on other libraries' tensors, where they lie."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.cuda.runtime.device import CudaDevice, Rows
from ...backends.runtime import Memory
from ...ir.dtypes import DTYPES, is_padded
from ...ir.support import dlpack
from ...ir.support.errors import InputError
from ...ir.types import Shape
from .bound import BoundPlan
from .contents import Contents, Port
from .cuda_array import CudaArray, OutputPool
from .routes import Route, Run

Input = np.ndarray | dlpack.Borrowed


class _Span(NamedTuple):
    """A whole input or output, as `outer` runs of `rows` rows of `row` bytes."""

    address: int
    outer: int
    rows: int
    row: int
    batched: bool


class _MovingPlan:
    """`own` has the addresses of the plan's own memory for its inputs and outputs."""

    def __init__(self, device: CudaDevice, plan: BoundPlan) -> None:
        self._ports = plan.inputs + plan.outputs
        self.own = [memory.handle for memory in self._ports]
        self.set_sizes = plan.set_sizes
        self.run = device.record_moving(plan.calls, self._ports)


class TensorRunner:
    def __init__(self, contents: Contents, device: CudaDevice) -> None:
        self._contents, self._device = contents, device
        self._plans: dict[int, _MovingPlan] = {}
        self._pool = OutputPool(device, len(contents.inputs) + 2 * len(contents.outputs))

    def borrow(self, value: Any, port: Port, card: int) -> Input:
        what = f"input {port.name!r}"
        if card != self._device.index:
            raise InputError(f"{what} is on cuda:{card}, but the module is on cuda:{self._device.index}")
        try:
            tensor = dlpack.borrow(value, self._device.stream)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InputError(f"{what} cannot be read through DLPack: {error}") from None
        if tensor.dtype != port.dtype:
            raise InputError(
                f"{what} is a CUDA tensor of {tensor.dtype}, but the module reads {port.dtype}: convert it"
            )
        if not tensor.dense:
            raise InputError(f"{what} is a CUDA tensor that is not row-major: make it contiguous first")
        if is_padded(port.dtype) and all(tensor.shape):
            return self.read(tensor).astype(DTYPES[port.dtype].storage)
        return tensor

    def read(self, tensor: Input) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        nbytes = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
        return np.ndarray(tensor.shape, tensor.dtype, self._device.read(Memory(tensor.address, nbytes)))

    def run(self, route: Route, inputs: Sequence[Input], bind: Callable[[int], BoundPlan]) -> list[CudaArray]:
        """Returns when the device has finished, so that the caller may change or free the inputs."""
        contents, device = self._contents, self._device
        uploads = [each for each in inputs if isinstance(each, np.ndarray)]
        sizes = list(map(_bytes, contents.outputs, route.outputs))
        memories = self._pool.take(sizes + [array.nbytes for array in uploads])
        outputs, uploaded = memories[: len(sizes)], memories[len(sizes) :]
        for memory, array in zip(uploaded, uploads, strict=True):
            device.write(memory, array)
        homes = iter(uploaded)
        addresses = [next(homes).handle if isinstance(each, np.ndarray) else each.address for each in inputs]
        addresses += [memory.handle for memory in outputs]
        ports = zip(contents.inputs + contents.outputs, route.inputs + route.outputs, addresses, strict=True)
        spans, start = [_span(*port, route.rows) for port in ports], 0
        try:
            for run, count in route.pieces:
                if run.number not in self._plans:
                    self._plans[run.number] = _MovingPlan(device, bind(run.number))
                for _ in range(count):
                    self._run_piece(run, spans, start)
                    start += run.rows
        finally:
            device.wait()
        self._pool.give_back(uploaded)
        return list(map(self._finished, contents.outputs, outputs, route.outputs))

    def _run_piece(self, run: Run, spans: Sequence[_Span], start: int) -> None:
        """Rows that are whole, together and aligned are used in place. Others pass through the plan's own.

        So do all that are shorter than the plan's bounds, since its kernels go as far as those.
        """
        plan, copy, addresses, fetches = self._plans[run.number], self._device.copy_rows, [], []
        variant = self._contents.variants[run.number]
        fills = list(map(operator.eq, run.inputs + run.outputs, variant.inputs + variant.outputs))
        plan.set_sizes(run)
        for number, (span, own) in enumerate(zip(spans, plan.own, strict=True)):
            first, rows = (start, run.rows) if span.batched else (0, 1)
            real, at = min(span.rows - first, rows), span.address + first * span.row
            aligned = at % self._device.borrowed_alignment == 0
            in_place = real == rows and (span.outer == 1 or rows == span.rows) and aligned and fills[number]
            addresses.append(at if in_place else own)
            if in_place:
                continue
            theirs, ours = Rows(at, span.rows * span.row), Rows(own, rows * span.row)
            if number >= len(self._contents.inputs):
                fetches.append((theirs, ours, real * span.row, span.outer))
                continue
            copy(ours, theirs, real * span.row, span.outer)
            # Padding repeats the last row, twice as many times with each copy.
            last, filled = ours._replace(address=own + (real - 1) * span.row), real
            while count := min(filled - real + 1, rows - filled):
                copy(ours._replace(address=own + filled * span.row), last, count * span.row, span.outer)
                filled += count
        plan.run(addresses)
        for fetch in fetches:
            copy(*fetch)

    def _finished(self, port: Port, memory: Memory, shape: Shape) -> CudaArray:
        if is_padded(port.dtype):
            words = self._device.read(memory).view(DTYPES[port.dtype].storage)
            self._device.write(memory, words.astype(port.dtype))
            self._device.wait()
        return self._pool.array(memory, shape, port.dtype)


def _bytes(port: Port, shape: Shape) -> int:
    return DTYPES[port.dtype].storage.itemsize * math.prod(shape)


def _span(port: Port, shape: Shape, address: int, rows: int) -> _Span:
    axis = port.batch_axis
    if axis is None:
        return _Span(address, 1, 1, _bytes(port, shape), False)
    return _Span(address, math.prod(shape[:axis]), rows, _bytes(port, shape[axis:]) // rows, True)
