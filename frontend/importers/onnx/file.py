"""Reading an ONNX file, and the weights that it keeps in other files of its folder."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ....ir.support.errors import DataError
from ..common.refusals import first_line

# Protocol Buffers cannot be longer, which is why large models keep their weights beside them.
_LONGEST = 2**31
HALVES = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}


class OnnxFile(NamedTuple):
    model: Any
    path: Path

    @property
    def from_torch(self) -> bool:
        return bool(self.model.producer_name == "pytorch")

    def array(self, stored: Any) -> np.ndarray:
        """Halves are widened."""
        try:
            external = stored.data_location == onnx.TensorProto.EXTERNAL
            array = self._external(stored) if external else onnx.numpy_helper.to_array(stored)
            return array.astype("float32") if stored.data_type in HALVES else array
        except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
            raise DataError(
                f"the tensor {stored.name!r} of {self.path.name} cannot be read: {error}"
            ) from None

    def _external(self, stored: Any) -> np.ndarray:
        entries = {entry.key: entry.value for entry in stored.external_data}
        location, folder = entries.get("location", ""), self.path.parent.resolve()
        source = (folder / location).resolve()
        if Path(location).is_absolute() or not source.is_relative_to(folder):
            raise ValueError(f"its data, {location!r}, lies outside the model's folder")
        if not source.is_file():
            raise ValueError(f"there is no file {location!r} beside the model")
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(stored.data_type)).newbyteorder("<")
        offset, count = int(entries.get("offset", 0)), math.prod(stored.dims)
        length = count * dtype.itemsize
        if int(entries.get("length", length)) != length:
            raise ValueError(
                f"its shape takes {length} bytes, but its length is given as {entries['length']}"
            )
        if not 0 <= offset <= offset + length <= source.stat().st_size:
            raise ValueError(f"{location!r} is too short to hold {length} bytes from byte {offset}")
        return np.fromfile(source, dtype, count, offset=offset).reshape(stored.dims)


def nodes_within(graph: Any) -> Iterator[Any]:
    """Those of its branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_within(attribute.g)


def read_model(path: str | os.PathLike[str]) -> OnnxFile:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"load_onnx needs the path of a file, but got a {type(path).__name__}")
    file, model = Path(os.path.expanduser(path)), onnx.ModelProto()
    try:
        if not file.is_file():
            raise DataError(f"there is no file {str(file)!r}")
        if file.stat().st_size > _LONGEST:
            raise DataError(f"{file} is not an ONNX model: those are at most 2 GiB")
        contents = file.read_bytes()
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}") from None
    if contents.startswith(b"version https://git-lfs"):
        raise DataError(f"{file} is a Git LFS pointer, not the model: run git lfs pull")
    try:
        model.ParseFromString(contents)
    except Exception as error:
        raise DataError(f"{file} is not an ONNX model, or is cut short: {first_line(error)}") from None
    if not (model.ir_version and model.opset_import and model.graph.output):
        raise DataError(f"{file} is not an ONNX model, or is cut short: it has no graph or no operator set")
    return OnnxFile(model, file)
