"""A weight in its storage on the host: packing it, and widening it again, a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import DTYPES
from ..support.errors import InputError
from ..support.threads import Workers, core_count
from ..types import Shape
from .storage import BLOCK, HALVES, INT8_ZERO, NF4_LEVELS, Blocks, stored_type

_CHUNK = 2**19  # elements
_NF4_BOUNDS = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2


class Streamed(ABC):
    """Initial values that are read a part at a time, from any thread. It is an initializer too."""

    dtype: str

    @abstractmethod
    def part(self, start: int, stop: int) -> np.ndarray:
        """Those elements of the flat tensor, as memory of `dtype` holds them."""

    def elements(self, start: int, stop: int) -> np.ndarray:
        """As float32."""
        return DTYPES[self.dtype].decode(self.part(start, stop))

    def __call__(self, generator: object, shape: Shape) -> np.ndarray:
        return self.elements(0, math.prod(shape)).reshape(shape)


@dataclass(eq=False)
class InMemory(Streamed):
    dtype: str
    flat: np.ndarray

    def part(self, start: int, stop: int) -> np.ndarray:
        return self.flat[start:stop]


@dataclass(frozen=True, eq=False)
class Packed:
    """`words` is the weight's memory. NumPy takes it for the float32 values that kernels widen it to."""

    storage: str
    shape: Shape
    words: np.ndarray

    @staticmethod
    def from_bytes(raw: np.ndarray, shape: Shape, storage: str) -> "Packed":
        return Packed(storage, shape, raw.view("uint8")[: stored_type(shape, storage).nbytes].view("<u4"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.storage in HALVES:
            values = DTYPES[HALVES[self.storage]].decode(self.words.view("<u2")[: math.prod(self.shape)])
        else:
            values = _unpacked(self.words, Blocks.of(self.shape, self.storage))
        return np.asarray(values.reshape(self.shape), dtype)


def words_of(values: np.ndarray | Packed) -> np.ndarray:
    return values.words if isinstance(values, Packed) else values


def packed(values: Streamed, shape: Shape, storage: str, what: str) -> Packed:
    return Packed.from_bytes(stored_words(values, shape, storage, what), shape, storage)


def stored_words(values: Streamed, shape: Shape, storage: str | None, what: str) -> np.ndarray:
    """Besides the result, this takes a few MiB for each thread."""
    type = stored_type(shape, storage)
    words = np.zeros(type.nbytes // 4, "<u4")
    if storage and storage not in HALVES:
        blocks = Blocks.of(shape, storage)
        words[blocks.first_level :] = NF4_LEVELS.view("<u4")[: blocks.words - blocks.first_level]
        _in_chunks(blocks.rows, blocks.length, lambda rows: _pack_rows(values, blocks, rows, words, what))
        return words
    record = DTYPES[type.dtype]

    def convert(span: range) -> None:
        part = values.part(span.start, span.stop)
        if values.dtype != type.dtype:
            wide = DTYPES[values.dtype].decode(part)
            with np.errstate(over="ignore", invalid="ignore"):
                part = record.encode(wide)
            if storage == "fp16" and (np.isinf(record.decode(part)) != np.isinf(wide)).any():
                raise InputError(f"{what} holds numbers that are too large for fp16: store it as bf16")
        words.view(record.storage)[span.start : span.stop] = part

    _in_chunks(type.size, 1, convert)
    return words


def _in_chunks(rows: int, length: int, work: Callable[[range], None]) -> None:
    step = max(_CHUNK // length, 1)
    chunks = [range(first, min(first + step, rows)) for first in range(0, rows, step)]
    if len(chunks) == 1:
        return work(chunks[0])
    with Workers(core_count()) as pool:
        list(pool.map(work, chunks))


def _views(words: np.ndarray, blocks: Blocks, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """The codes of those rows as [groups, width, the bytes of a word], and their scales as a column."""
    codes = words[rows.start * blocks.row_words : rows.stop * blocks.row_words]
    scales = words[blocks.first_scale :][rows.start * blocks.row_blocks : rows.stop * blocks.row_blocks]
    return codes.view("uint8").reshape(-1, blocks.width, 4), scales.view("<f4")[:, None]


def _pack_rows(values: Streamed, blocks: Blocks, rows: range, words: np.ndarray, what: str) -> None:
    """Each element gets the nearest level, under the scale that makes its block's largest the last one."""
    x = values.elements(rows.start * blocks.length, rows.stop * blocks.length).reshape(len(rows), -1)
    if blocks.padded > blocks.length:
        x = np.pad(x, ((0, 0), (0, blocks.padded - blocks.length)))
    x, (target, scales) = x.reshape(-1, BLOCK), _views(words, blocks, rows)
    # Without its sign, a float orders as its bits do, and NumPy is quicker on those.
    largest = (x.view("<i4") & 0x7FFFFFFF).max(1, keepdims=True).view("<f4")
    if not np.isfinite(largest).all():
        raise InputError(f"{what} holds numbers that are not finite, which {blocks.bits}-bit codes cannot")
    scales[:] = largest / (INT8_ZERO - 1) if blocks.bits == 8 else largest
    x = x / np.where(scales > 0, scales, np.float32(1))
    if blocks.bits == 8:
        codes = (np.rint(x, out=x).clip(1 - INT8_ZERO, INT8_ZERO - 1, out=x) + INT8_ZERO).astype("uint8")
    else:
        codes = np.zeros(x.shape, "uint8")
        for bound in _NF4_BOUNDS:
            codes += (x > bound).view("uint8")
        codes = codes.reshape(-1, 2, blocks.width)
        codes = codes[:, 0] + codes[:, 1] * np.uint8(16)
    for byte, plane in enumerate(codes.reshape(-1, 4, blocks.width).transpose(1, 0, 2)):
        target[:, :, byte] = plane


def _unpacked(words: np.ndarray, blocks: Blocks) -> np.ndarray:
    wide = np.empty((blocks.rows, blocks.length), "float32")
    levels = words[blocks.first_level :].view("<f4")

    def unpack(rows: range) -> None:
        codes, scales = _views(words, blocks, rows)
        codes = codes.transpose(0, 2, 1)
        if blocks.bits == 8:
            x = codes.astype("float32", order="C") - INT8_ZERO
        else:
            x = levels.take(np.stack([codes & 15, codes >> 4], 2))
        wide[rows.start : rows.stop] = (x.reshape(-1, BLOCK) * scales).reshape(len(rows), -1)[
            :, : blocks.length
        ]

    _in_chunks(blocks.rows, blocks.length, unpack)
    return wide
