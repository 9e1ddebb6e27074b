"""Safetensors files, read and written one tensor at a time. The library only handles whole files."""

import json
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...ir.dtypes import DTYPES, from_memory
from ...ir.state.packed import Packed, words_of
from ...ir.state.storage import STORAGES, stored_type
from ...ir.support.errors import DataError
from ...ir.support.files import file_errors
from ...ir.support.limits import check_size, parse_json
from ...ir.support.tensor_header import METADATA, read_entries
from ...ir.types import Shape, round_up

Metadata = dict[str, str]

# In the metadata: the storage and the shape of each Packed.
_STORED = "gradkiln_stored"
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
    """The `dtype` of a Packed is its storage."""

    shape: Shape
    dtype: str

    @staticmethod
    def of(x: Any) -> "Outline":
        return Outline(x.shape, x.storage if isinstance(x, Packed) else x.dtype.name)

    @property
    def in_file(self) -> tuple[Shape, str, int]:
        """Its shape, its code and its bytes there. Halves are plain tensors, and codes are words."""
        if self.dtype not in STORAGES:
            return self.shape, _CODES[self.dtype], math.prod(self.shape) * np.dtype(self.dtype).itemsize
        type = stored_type(self.shape, self.dtype)
        code = "BF16" if type.dtype == "bfloat16" else _CODES[type.dtype]
        return type.shape, code, type.size * DTYPES[type.dtype].storage.itemsize


class Tensors(Mapping[str, Any]):
    """Arrays, or Packed weights, that are read anew whenever they are asked for, so that only one is held."""

    def __init__(self, outlines: dict[str, Outline], read: Callable[[str], Any]) -> None:
        self.outlines, self._read = outlines, read

    @staticmethod
    def of(arrays: Mapping[str, Any]) -> "Tensors":
        if isinstance(arrays, Tensors):
            return arrays
        return Tensors({name: Outline.of(x) for name, x in arrays.items()}, arrays.__getitem__)

    def only(self, names: Iterable[str]) -> "Tensors":
        return Tensors({name: self.outlines[name] for name in names}, self._read)

    def __getitem__(self, name: str) -> Any:
        if name not in self.outlines:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.outlines

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


def bytes_of(array: np.ndarray | Packed) -> memoryview:
    return np.ascontiguousarray(words_of(array)).reshape(-1).view("uint8").data


def checksum(array: np.ndarray | Packed) -> int:
    return zlib.crc32(bytes_of(array))


def write_tensors(
    file: BinaryIO, tensors: Tensors, metadata_for: Callable[[dict[str, int]], Metadata | None]
) -> None:
    """Each is read once, in order. The metadata may hold their checksums, so it is filled in last."""
    entries, end = dict[str, Any](), 0
    for name, outline in tensors.outlines.items():
        shape, code, nbytes = outline.in_file
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + nbytes]}
    stored = {name: outline for name, outline in tensors.outlines.items() if outline.dtype in STORAGES}

    def header(checksums: dict[str, int]) -> bytes:
        metadata = (metadata_for(checksums) or {}) | ({_STORED: json.dumps(stored)} if stored else {})
        fields = ({METADATA: metadata} if metadata else {}) | entries
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()

    def written(name: str) -> int:
        array = tensors[name]
        file.write(bytes_of(array)[: tensors.outlines[name].in_file[2]])
        return checksum(array)

    # Room for the longest checksums and for one of the metadata itself, with the tensors aligned after it.
    room = (len(header(dict.fromkeys(tensors, 2**32 - 1))) + 24) // 8 * 8
    check_size(room, _MOST_HEADER_BYTES, "its header")
    file.seek(8 + room)
    checksums = {name: written(name) for name in tensors}
    file.seek(0)
    file.write(room.to_bytes(8, "little") + header(checksums).ljust(room))


def read_tensors(path: Path) -> tuple[Tensors, Metadata]:
    """bfloat16 becomes float32, unless it was Packed. The file stays open while the tensors are kept.

    A damaged one raises the library's SafetensorError.
    """
    file = open(path, "rb")  # noqa: SIM115

    def read(name: str) -> np.ndarray | Packed:
        (first, last), (shape, dtype) = entries[name]["data_offsets"], outlines[name]
        raw, size = np.zeros(round_up(last - first, 8), "uint8"), math.prod(shape)
        with file_errors(f"cannot read {name!r} from {path}"):
            file.seek(start + first)
            if file.readinto(raw[: last - first].data) != last - first:
                raise OSError("it has been cut short")
        if dtype in STORAGES:
            return Packed.from_bytes(raw, shape, dtype)
        is_bfloat16 = entries[name]["dtype"] == "BF16"
        return (from_memory(raw, size, "bfloat16") if is_bfloat16 else raw.view(dtype)[:size]).reshape(shape)

    weakref.finalize(read, file.close)
    (entries, metadata, start), outlines = read_entries(file), {}
    for name, entry in entries.items():
        if entry["dtype"] not in (*_DTYPES, "BF16"):
            raise DataError(f"{name!r} in {path} is {entry['dtype']}: save it with at least 16 bits")
        outlines[name] = Outline(tuple(entry["shape"]), _DTYPES.get(entry["dtype"], "float32"))
    try:
        outlines |= _stored_outlines(metadata.get(_STORED, "{}"), entries)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise DataError(f"{path} is damaged: its list of stored weights is wrong ({error})") from None
    return Tensors(outlines, read), metadata


def _stored_outlines(text: str, entries: Mapping[str, Any]) -> dict[str, Outline]:
    found = {name: Outline(tuple(shape), storage) for name, (shape, storage) in parse_json(text).items()}
    for name, outline in found.items():
        sound = outline.dtype in STORAGES and all(type(size) is int and size > 0 for size in outline.shape)
        if not sound or outline.in_file[:2] != (tuple(entries[name]["shape"]), entries[name]["dtype"]):
            raise ValueError(f"about {name!r}")
    return found
