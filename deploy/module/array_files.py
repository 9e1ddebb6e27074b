"""The files of arrays that a module's weights and inputs come in."""

import importlib.util
from pathlib import Path

import numpy as np

from ...ir.support.errors import DataError
from ...ir.support.files import file_errors
from ...train.checkpoint import contents
from ...train.data.numpy_files import check_unpacked_size, numpy_errors


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Of an .npy, .npz or safetensors file, whatever its name. Of a checkpoint, only the weights."""
    found = read_file(path)
    return (
        {name: np.asarray(x) for name, x in found.weights().items()}
        if isinstance(found, contents.Checkpoint)
        else found
    )


def read_file(path: Path) -> np.ndarray | dict[str, np.ndarray] | contents.Checkpoint:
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
