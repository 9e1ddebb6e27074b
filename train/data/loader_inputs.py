"""Fitting a loader's arrays to a graph's inputs, for training and for validation."""

import math
from collections.abc import Iterable

from ...frontend.analysis import size_info
from ...ir.support.checks import check_name
from ...ir.support.errors import DataError, InputError
from ...ir.types import Shape, TensorType, show
from ..engine.engine import Engine
from .loader import Batch, DataLoader, arrays_of
from .mnist import MnistLoader


def all_batches_fixed(engine: Engine, inputs: list[str]) -> bool:
    return all(isinstance(size, int) for name in inputs for size in engine.graph.inputs[name].shape[:1])


def any_batch_fixed(engine: Engine, inputs: Iterable[str]) -> bool:
    shapes = (engine.graph.inputs[name].shape for name in inputs)
    return any(not shape or isinstance(shape[0], int) for shape in shapes)


def arrays_for(
    engine: Engine, loader: DataLoader, data_input: str, label_input: str, needed: list[str]
) -> Batch:
    """The loader's arrays for the inputs that are needed, by name."""
    inputs = engine.graph.inputs
    if label_input in inputs and isinstance(loader, MnistLoader):
        loader.encode_labels(tuple(inputs[label_input].shape[1:]), inputs[label_input].dtype)
    arrays = arrays_of(loader, data_input, label_input)
    for name in arrays:
        try:
            check_name(name, inputs, "input")
        except InputError as error:
            raise InputError(
                f"the loader feeds an {error}. Name its arrays in a dict, or set data_input and label_input"
            ) from None
    if not set(needed).intersection(arrays):
        raise DataError("the step reads none of the inputs that the loader supplies")
    return {name: arrays[name] for name in needed if name in arrays}


def batch_types(engine: Engine, arrays: Batch, batch: int) -> dict[str, TensorType]:
    """A sample has the shape that its input declares after the first axis, or is flat."""
    inputs, types = engine.graph.inputs, {}
    shapes: dict[str, Shape] = {}
    for name, array in arrays.items():
        declared, shape = inputs[name].shape, (batch, *array.shape[1:])
        flat = len(shape) != len(declared) and (len(shape) <= 2 or len(declared) == 1)
        shapes[name] = (math.prod(shape),) if flat else shape
        if len(declared) > 1 and isinstance(declared[0], int) and declared[0] != batch:
            raise DataError(
                f"the loader's batches have {batch} samples, but input {name!r} takes {declared[0]}"
            )
    varying = {name: shape for name, shape in shapes.items() if name not in engine.checker.fixed}
    sizes = size_info.match_sizes(engine.graph, varying) if varying else {}
    for name, shape in shapes.items():
        type = types[name] = size_info.tensor_type(inputs[name], sizes)
        rows_fit = len(type.shape) < 2 or type.shape[0] == batch
        if not rows_fit or shape not in (type.shape, (type.size,)):
            raise DataError(
                f"the loader's batches for {name!r} have shape {show((batch, *arrays[name].shape[1:]))}, "
                f"but that input takes {show(type.shape)}"
            )
    return types
