"""How the weights that PyTorch saves for a model differ from its Graph's parameters."""

import zlib
from typing import NamedTuple

import numpy as np

from .graph import Graph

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


def names_of(graph: Graph) -> TorchNames:
    return TorchNames(tuple(sorted(graph._linear)), dict(graph._aliases), dict(graph._fixed))


def digest(array: np.ndarray) -> int:
    """The same in whichever type it was saved. The types differ in the number that a mask hides with."""
    numbers = np.array(array, "<f8", order="C")
    # bfloat16 rounds -10000 up a little.
    hidden = numbers < 0.99 * _HIDING
    if (hidden | (numbers == 0)).all():
        numbers[hidden] = _HIDING
    return zlib.crc32(numbers.reshape(-1).data, zlib.crc32(repr(array.shape).encode()))
