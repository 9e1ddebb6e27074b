"""A file of weights that stays mapped for as long as a graph may read it, even once it is deleted."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from ...ir.support.errors import DataError


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self._stamp = self._stamp_now()
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, nbytes: int) -> np.ndarray:
        """A copy. The pages are then left to the system's cache, so they do not pile up in the process."""
        if self._stamp_now() != self._stamp:
            raise DataError(f"{self.path} has been written to since the model was loaded: load it again")
        data = np.frombuffer(self._map, "uint8", nbytes, offset).copy()
        if nbytes and hasattr(mmap, "MADV_DONTNEED"):
            before = offset % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, offset - before, nbytes + before)
        return data
