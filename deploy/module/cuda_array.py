"""A module's output in the GPU's memory, which other libraries take through DLPack."""

import weakref
from collections import deque
from typing import Any

import numpy as np

from ...backends.cuda.runtime.device import CudaDevice
from ...backends.runtime import Memory
from ...ir.support import dlpack
from ...ir.types import Shape


class CudaArray:
    """Its values are complete, so no stream need wait for them. `np.asarray` copies them to the host."""

    def __init__(self, device: CudaDevice, memory: Memory, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._device, self._memory = device, memory

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.index

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        own = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != own:
            return np.asarray(self, copy=copy).__dlpack__(max_version=max_version, dl_device=dl_device)
        lent = self
        if copy:
            memory = self._device.allocate_to_lend(self._memory.nbytes)
            lent = CudaArray(self._device, memory, self.shape, self.dtype.name)
            self._device.copy(lent._memory, self._memory)
            self._device.wait()
        return dlpack.lend(lent, lent._memory.handle, self.shape, self.dtype.name, own, max_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array in the GPU's memory reaches NumPy only as a copy")
        values: np.ndarray = np.ndarray(self.shape, self.dtype, self._device.read(self._memory))
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<CudaArray {self.dtype}{list(self.shape)} on cuda:{self._device.index}>"


class OutputPool:
    """Keeps the memory of the last few arrays that were let go, since allocating takes longer than a run."""

    def __init__(self, device: CudaDevice, most: int) -> None:
        self._device = device
        self._returned: deque[Memory] = deque(maxlen=most)

    def take(self, sizes: list[int]) -> list[Memory]:
        spare = [self._returned.popleft() for _ in range(len(self._returned))]
        if spare:
            # A library lets go of an array as soon as it has queued the last kernel that reads it.
            self._device.wait_for_all()
        taken = []
        for nbytes in sizes:
            fitting = [n for n, memory in enumerate(spare) if memory.nbytes == nbytes]
            taken.append(spare.pop(fitting[0]) if fitting else self._device.allocate_to_lend(nbytes))
        self._returned.extend(spare)
        return taken

    def give_back(self, memories: list[Memory]) -> None:
        self._returned.extend(memories)

    def array(self, memory: Memory, shape: Shape, dtype: str) -> CudaArray:
        array = CudaArray(self._device, memory, shape, dtype)
        weakref.finalize(array, _give_back, weakref.ref(self._returned), memory).atexit = False
        return array


def _give_back(pool: "weakref.ref[deque[Memory]]", memory: Memory) -> None:
    if (returned := pool()) is not None:
        returned.append(memory)
