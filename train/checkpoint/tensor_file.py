"""Safetensors files, read and written one tensor at a time. The library only handles whole files."""

import json
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...ir.dtypes import from_memory
from ...ir.support.errors import DataError
from ...ir.support.files import file_errors
from ...ir.support.limits import check_size
from ...ir.types import Shape

Metadata = dict[str, str]

_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()} | {"bfloat16": "BF16"}


class Outline(NamedTuple):
    shape: Shape
    dtype: str


class Tensors(Mapping[str, np.ndarray]):
    """Arrays that are read anew whenever they are asked for, so that only one need be in memory."""

    def __init__(self, outlines: dict[str, Outline], read: Callable[[str], np.ndarray]) -> None:
        self.outlines, self._read = outlines, read

    @staticmethod
    def of(arrays: Mapping[str, np.ndarray]) -> "Tensors":
        if isinstance(arrays, Tensors):
            return arrays
        return Tensors(
            {name: Outline(x.shape, x.dtype.name) for name, x in arrays.items()}, arrays.__getitem__
        )

    def only(self, names: Iterable[str]) -> "Tensors":
        return Tensors({name: self.outlines[name] for name in names}, self._read)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.outlines:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.outlines

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view("uint8").data


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(bytes_of(array))


def write_tensors(
    file: BinaryIO, tensors: Tensors, metadata_for: Callable[[dict[str, int]], Metadata | None]
) -> None:
    """Each is read once, in order. The metadata may hold their checksums, so it is filled in last."""
    entries, end = dict[str, Any](), 0
    for name, (shape, dtype) in tensors.outlines.items():
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}

    def header(checksums: dict[str, int]) -> bytes:
        metadata = metadata_for(checksums)
        fields = ({_METADATA: metadata} if metadata else {}) | entries
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()

    def written(array: np.ndarray) -> int:
        file.write(bytes_of(array))
        return checksum(array)

    # Room for the longest checksums and for one of the metadata itself, with the tensors aligned after it.
    room = (len(header(dict.fromkeys(tensors, 2**32 - 1))) + 24) // 8 * 8
    check_size(room, _MOST_HEADER_BYTES, "its header")
    file.seek(8 + room)
    checksums = {name: written(tensors[name]) for name in tensors}
    file.seek(0)
    file.write(room.to_bytes(8, "little") + header(checksums).ljust(room))


def read_tensors(path: Path) -> tuple[Tensors, Metadata]:
    """bfloat16 becomes float32. The file stays open for as long as the tensors are kept.

    A damaged one raises the library's SafetensorError.
    """
    import safetensors

    file = open(path, "rb")  # noqa: SIM115

    def read(name: str) -> np.ndarray:
        entry = entries[name]
        raw = np.empty(math.prod(entry["shape"]), _DTYPES.get(entry["dtype"], "uint16"))
        with file_errors(f"cannot read {name!r} from {path}"):
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(raw.view("uint8").data) != raw.nbytes:
                raise OSError("it has been cut short")
        return (from_memory(raw, raw.size, "bfloat16") if entry["dtype"] == "BF16" else raw).reshape(
            entry["shape"]
        )

    weakref.finalize(read, file.close)
    # The library checks the header against the file.
    with safetensors.safe_open(path, "np"):
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    start, metadata, outlines = file.tell(), entries.pop(_METADATA, None) or {}, {}
    for name, entry in entries.items():
        if entry["dtype"] not in (*_DTYPES, "BF16"):
            raise DataError(f"{name!r} in {path} is {entry['dtype']}: save it with at least 16 bits")
        outlines[name] = Outline(tuple(entry["shape"]), _DTYPES.get(entry["dtype"], "float32"))
    return Tensors(outlines, read), metadata
