"""How the weights that PyTorch saves for a model differ from its Graph's parameters."""

import zlib
from typing import NamedTuple

import numpy as np

from ..graph import Graph
from ..provenance import provenance_of

# Batch norm's, which an import never reads.
COUNT_OF_BATCHES = "num_batches_tracked"

_HIDING = -1e4


class TorchNames(NamedTuple):
    """linear   the weights of Linear layers, which PyTorch keeps as [n_out, n_in]
    aliases  the parameter that each further name of a tied weight stands for; a parameter that an ONNX
             file had merged with another stands for that one in a file that lacks it
    fixed    the digest of each saved buffer that the import compiled in, or None if it does not matter
    """

    linear: tuple[str, ...]
    aliases: dict[str, str]
    fixed: dict[str, int | None]


class Shared(NamedTuple):
    """Where a tensor lies in the memory of the parameter `owner`. Strides count elements."""

    owner: str
    owner_strides: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, values: np.ndarray) -> np.ndarray:
        """Its values, given the owner's."""
        last = sum((size - 1) * stride for size, stride in zip(values.shape, self.owner_strides, strict=True))
        memory, width = np.zeros(last + 1, values.dtype), values.itemsize
        np.ndarray(values.shape, values.dtype, memory, 0, [width * n for n in self.owner_strides])[...] = (
            values
        )
        return np.ndarray(
            self.shape, values.dtype, memory, width * self.offset, [width * n for n in self.strides]
        )


def shared_weights(graph: Graph) -> dict[str, Shared]:
    """The saved tensors that an import made views of a parameter, by name."""
    return dict(provenance_of(graph).shared)


def names_of(graph: Graph) -> TorchNames:
    known = provenance_of(graph)
    return TorchNames(tuple(sorted(known.linear)), dict(known.aliases), dict(known.fixed))


def digest(array: np.ndarray) -> int:
    """The same in whichever type it was saved. The types differ in the number that a mask hides with."""
    numbers = np.array(array, "<f8", order="C")
    # bfloat16 rounds -10000 up a little.
    hidden = numbers < 0.99 * _HIDING
    if (hidden | (numbers == 0)).all():
        numbers[hidden] = _HIDING
    return zlib.crc32(numbers.reshape(-1).data, zlib.crc32(repr(array.shape).encode()))
