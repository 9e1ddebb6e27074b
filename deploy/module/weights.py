"""Weights that replace a model's own, and the files of arrays that they and inputs come in."""

import importlib.util
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.importers.torch_names import TorchNames
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import PathLike, as_path, file_errors
from ...ir.types import TensorType
from ...train.checkpoint import contents
from ...train.checkpoint.torch_weights import converted
from ...train.data.numpy_files import check_unpacked_size, numpy_errors
from ...train.engine.arrays import as_held
from .contents import Values, Weight, values_of

Weights = Mapping[str, Any] | PathLike

_MOST_PROBLEMS = 40


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Of an .npy, .npz or safetensors file, whatever its name. Of a checkpoint, only the weights."""
    found = _read(path)
    return (
        {name: np.asarray(x) for name, x in found.weights().items()}
        if isinstance(found, contents.Checkpoint)
        else found
    )


def _read(path: Path) -> np.ndarray | dict[str, np.ndarray] | contents.Checkpoint:
    with file_errors(f"cannot read {path}"):
        if not path.is_file():
            raise DataError(f"there is no file at {path}")
        with numpy_errors(path), open(path, "rb") as file:
            start = file.read(9)
            file.seek(0)
            if start.startswith(b"\x93NUMPY"):
                return np.load(file, allow_pickle=False)
            if start.startswith(b"PK\3\4"):
                with np.load(file, allow_pickle=False) as archive:
                    check_unpacked_size(archive, path)
                    arrays = dict(archive)
                if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                    raise DataError(f"{path} is a zip file, but no .npz: save NumPy arrays or safetensors")
                return arrays
            if start[8:] != b"{":
                raise DataError(f"{path} is not an .npy, .npz or safetensors file")
    if importlib.util.find_spec("safetensors") is None:
        raise DataError(f"reading {path} needs one more package: pip install safetensors")
    return contents.read(path)


def fitted(
    given: Weights, weights: Sequence[Weight], unused: Collection[str], names: TorchNames | None
) -> Values:
    """A value for each weight, or an error that names all that is wrong. State may be left out."""
    in_file = isinstance(given, str | os.PathLike)
    arrays: Any = given
    left_out: Collection[str] = ()
    if isinstance(given, str | os.PathLike):
        arrays = _read(as_path(given))
        if isinstance(arrays, contents.Checkpoint):
            left_out = arrays.header.left_out if arrays.header else ()
            shapes = dict.fromkeys(unused, ()) | {weight.name: weight.shape for weight in weights}
            arrays = converted(arrays, shapes, names, as_path(given))
    if not isinstance(arrays, Mapping):
        got = f"{given} holds one array" if in_file else f"got {type(given).__name__}"
        raise InputError(f"weights are {{name: array}}, or an .npz or safetensors file, but {got}")
    known, problems = {weight.name for weight in weights}.union(unused), []
    present = {weight.name: weight for weight in weights if weight.name in arrays}

    def read(name: str) -> Any:
        return as_held(arrays[name], TensorType(present[name].shape), present[name].storage, repr(name))

    if missing := [weight.name for weight in weights if weight.name not in arrays and not weight.state]:
        problems.append(f"missing: {listed(missing)}")
    if any(name in left_out for name in missing):
        problems.append("it was saved with frozen=False: load it into a Session, and save that whole")
    if extra := [name for name in arrays if name not in known]:
        problems.append(f"not in the model: {listed(extra)}")
    for name in present:
        try:
            read(name)
        except InputError as error:
            problems.append(str(error))
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        lead = f"the weights in {given}" if in_file else "the weights"
        raise (DataError if in_file else InputError)(
            f"{lead} do not fit the model:\n  " + ";\n  ".join(problems)
        )
    return values_of(present.values(), read)
