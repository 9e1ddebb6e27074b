"""A model's safetensors files. Their headers are checked against the graph before any values are read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.dtypes import DTYPES
from ...ir.state.packed import InMemory, Streamed
from ...ir.support.checks import listed
from ...ir.support.errors import DataError
from ...ir.support.tensor_header import read_entries
from ...ir.types import Shape, show
from .mapped_file import MappedFile
from .source import Source, read_json

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"[^/\\:\0]+\.safetensors")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Older files hold these, which follow from the configuration.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_COMPARED = 2**22  # elements at a time


@dataclass(eq=False)
class Stored(Streamed):
    """A tensor in a file. Its `dtype` is the file's own word if it is no float that we read."""

    file: MappedFile
    offset: int
    dtype: str
    shape: Shape

    def part(self, start: int, stop: int) -> np.ndarray:
        type = DTYPES[self.dtype].storage
        return self.file.read(self.offset + start * type.itemsize, (stop - start) * type.itemsize).view(type)

    def read(self) -> np.ndarray:
        """As float32."""
        return self(None, self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled graph does not depend on the file."""
        return InMemory, (self.dtype, self.part(0, math.prod(self.shape)))


def list_weights(source: Source) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for path in _files(source):
        for name, stored in _contents(path).items():
            if name in found:
                raise DataError(
                    f"{source} holds {name!r} in both {found[name].file.path.name} and {path.name}"
                )
            found[name] = stored
    return {name: stored for name, stored in found.items() if not name.endswith(_BUFFERS)}


def _files(source: Source) -> list[Path]:
    found = source.find(_WHOLE, _INDEX)
    if found is None:
        raise DataError(
            f"{source} has neither {_WHOLE} nor {_INDEX}. Pickled weights, such as pytorch_model.bin, "
            "can run code and are never read: save the model again as safetensors"
        )
    return [found] if found.name == _WHOLE else _shards(source, found)


def _shards(source: Source, index: Path) -> list[Path]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise DataError(f"{index} has no weight_map")
    for name in homes.values():
        if not isinstance(name, str) or not _SHARD_NAME.fullmatch(name):
            raise DataError(f"{index} names the shard {name!r}, which is no safetensors file in its folder")
    shards = {name: source.find(name) for name in sorted(set(homes.values()))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise DataError(f"{source} lacks the shard {listed(missing)}")
    return [path for path in shards.values() if path]


def _contents(path: Path) -> dict[str, Stored]:
    import safetensors

    try:
        with path.open("rb") as file:
            header, _, start = read_entries(file)
        mapped = MappedFile(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"{path} is damaged or is not safetensors: {error}") from None
    return {
        name: Stored(
            mapped,
            start + entry["data_offsets"][0],
            _DTYPES.get(entry["dtype"], entry["dtype"]),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def fitting_weights(
    source: Source, stored: Mapping[str, Stored], shapes: Mapping[str, Shape]
) -> dict[str, Stored]:
    """Exactly the weights in `shapes`, or an error that names all that differs."""
    both = [name for name in shapes if name in stored]
    problems = {
        "missing": [repr(name) for name in shapes if name not in stored],
        "extra": [repr(name) for name in stored if name not in shapes],
        "misshapen": [
            f"{name!r} is {show(stored[name].shape)} instead of {show(shapes[name])}"
            for name in both
            if stored[name].shape != shapes[name]
        ],
        "not F32, F16 or BF16": [
            f"{name!r} is {stored[name].dtype}" for name in both if stored[name].dtype not in DTYPES
        ],
    }
    if lines := [f"\n  {kind}: {listed(names, str)}" for kind, names in problems.items() if names]:
        raise DataError(f"the weights of {source} do not fit its config.json{''.join(lines)}")
    return {name: stored[name] for name in shapes}


def is_copy(first: Stored, second: Stored) -> bool:
    size = math.prod(first.shape)
    spans = ((start, min(start + _COMPARED, size)) for start in range(0, size, _COMPARED))
    alike = first.dtype in DTYPES and second.dtype in DTYPES and first.shape == second.shape
    return alike and all(
        np.array_equal(first.elements(*at), second.elements(*at), equal_nan=True) for at in spans
    )
