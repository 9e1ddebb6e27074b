"""Data sets in MNIST's IDX format."""

import gzip
import math
import struct
import zlib
from typing import Any

import numpy as np

from ...ir.support.errors import DataError
from ...ir.support.files import PathLike, as_path
from ...ir.types import show
from .loader import DataLoader

_GZIP = b"\x1f\x8b"
_MAGIC = {"images": b"\0\0\x08\x03", "labels": b"\0\0\x08\x01"}
_PIECE = 1 << 24
_MOST_BYTES = 8 * 2**30


class MnistDataset:
    """`images` is float32 [samples, pixels] in [0, 1]; `labels` is int32 [samples]. Both are read-only."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        """From bytes, as the files hold them."""
        self.images = np.divide(pixels.reshape(len(pixels), -1), 255, dtype="float32")
        self.labels = labels.astype("int32")
        self.images.flags.writeable = self.labels.flags.writeable = False

    @staticmethod
    def load(images_path: PathLike, labels_path: PathLike) -> "MnistDataset":
        """Reads two IDX files, each either plain or compressed with gzip."""
        pixels, labels = _read_idx(images_path, "images"), _read_idx(labels_path, "labels")
        if len(pixels) != len(labels):
            raise DataError(
                f"{images_path} holds {len(pixels)} images, but {labels_path} holds {len(labels)} labels"
            )
        return MnistDataset(pixels, labels)

    load_gz = load

    def __len__(self) -> int:
        return len(self.labels)

    def loader(
        self, batch_size: int, *, shuffle: bool = True, seed: int = 0, drop_last: bool | None = None
    ) -> DataLoader:
        """Its labels are class numbers or one-hot rows, whichever the graph takes."""
        loader = MnistLoader(
            self.images, self.labels, batch_size=batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last
        )
        loader._classes = self.labels
        return loader


class MnistLoader(DataLoader):
    _classes: np.ndarray

    def encode_labels(self, sample_shape: tuple[Any, ...], dtype: str) -> None:
        """As the graph takes one label."""
        width = sample_shape[0] if len(sample_shape) == 1 and dtype == "float32" else 1
        if not isinstance(width, int) or width == 1:
            self._labels = self._classes
        elif self._classes.max() >= width:
            raise DataError(
                f"the data set has class {self._classes.max()}, but the graph takes {width} classes"
            )
        elif self._labels is None or self._labels.shape[1:] != sample_shape:
            self._labels = np.eye(width, dtype="float32")[self._classes]
            self._labels.flags.writeable = False


def _read_idx(path: PathLike, kind: str) -> np.ndarray:
    try:
        with open(as_path(path), "rb") as file:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file, path, kind)
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None


def _parse(file: Any, path: PathLike, kind: str) -> np.ndarray:
    magic = file.read(4)
    found = next((name for name, known in _MAGIC.items() if magic == known), None)
    if found and found != kind:
        raise DataError(f"{path} holds {found}, not {kind}: are the two paths swapped?")
    if len(magic) == 4 and not found:
        raise DataError(f"{path} is not an IDX file of {kind}: it starts with {magic.hex(' ')}")
    rank = _MAGIC[kind][3]
    header = file.read(4 * rank)
    if len(header) < 4 * rank:
        raise DataError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{rank}I", header)
    size = math.prod(shape)
    if size == 0:
        raise DataError(f"{path} is empty: its header gives the shape {show(shape)}")
    if size > _MOST_BYTES:
        raise DataError(
            f"{path} is damaged or too large: its header promises {show(shape)}, {size:,} bytes, "
            f"past the limit of {_MOST_BYTES:,}"
        )
    # In pieces, so that a wrong header cannot claim more memory than the file has bytes.
    body = bytearray()
    while len(body) < size and (piece := file.read(min(_PIECE, size - len(body)))):
        body += piece
    if len(body) < size:
        raise DataError(
            f"{path} is truncated: its header promises {show(shape)}, {size} bytes, but {len(body)} follow"
        )
    if file.read(1):
        raise DataError(f"{path} is oversized: more follows the {show(shape)} that its header promises")
    return np.frombuffer(body, "uint8").reshape(shape)
