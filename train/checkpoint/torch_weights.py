"""Weights as PyTorch saves them, under a model's own names and in its own layouts."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from ...frontend.importers.torch_names import COUNT_OF_BATCHES, TorchNames, digest
from ...ir.state.storage import STORAGES
from ...ir.support.checks import listed
from ...ir.support.errors import DataError
from ...ir.types import Shape
from .contents import Checkpoint
from .tensor_file import Outline, Tensors

_UNMARK = "save it with Linear weights as [n_in, n_out] and without that mark"


def converted(
    saved: Checkpoint, shapes: Mapping[str, Shape], names: TorchNames | None, path: Path
) -> Tensors:
    """What is missing, extra or misshapen is left for the caller to refuse.

    `names` is None for a module that has no record of them.
    """
    stored, metadata = saved.weights(), saved.metadata or {}
    sources = _sources(stored, metadata, shapes, names or TorchNames((), {}, {}), path)
    outlines = {name: stored.outlines[source] for name, source in sources.items()}
    turned = _turned(outlines, shapes, names, path) if metadata.get("format") == "pt" else set()
    outlines |= {
        name: Outline(shapes[name], "float32" if outlines[name].dtype in STORAGES else outlines[name].dtype)
        for name in turned
    }
    return Tensors(
        outlines,
        lambda name: np.asarray(stored[sources[name]]).T if name in turned else stored[sources[name]],
    )


def _sources(
    stored: Tensors, metadata: Mapping[str, str], parameters: Collection[str], names: TorchNames, path: Path
) -> dict[str, str]:
    """The file's name for each of the model's."""
    sources: dict[str, str] = {}
    for source in stored:
        name = source if source in parameters else names.aliases.get(source, source)
        if name in sources:
            if not np.array_equal(stored[source], stored[sources[name]], equal_nan=True):
                raise DataError(
                    f"the model ties {source!r} to {sources[name]!r}, but they differ in {path}: "
                    "import the module with the two untied"
                )
        elif name in parameters:
            sources[name] = source
        elif name in names.fixed:
            if names.fixed[name] is not None and names.fixed[name] != digest(stored[name]):
                raise DataError(
                    f"the import compiled the buffer {name!r} in, but {path} has other values for it: "
                    "load the file into the PyTorch module, and import that"
                )
        elif name.rpartition(".")[2] != COUNT_OF_BATCHES:
            sources[name] = source
    # save_model stores tied weights once, and notes where each name that it dropped has gone.
    elsewhere = {name: metadata.get(name) or names.aliases.get(name, name) for name in parameters}
    dropped = {name: source for name, source in elsewhere.items() if name not in sources and source in stored}
    kept = set(dropped.values()).difference(parameters)
    return {name: source for name, source in sources.items() if name not in kept} | dropped


def _turned(
    outlines: Mapping[str, Outline], shapes: Mapping[str, Shape], names: TorchNames | None, path: Path
) -> set[str]:
    """The weights to transpose, in a file that is marked as PyTorch's."""
    matrices = {name: shape for name, shape in shapes.items() if name in outlines and len(shape) == 2}
    square = {name for name, (rows, columns) in matrices.items() if rows == columns > 1}
    if names is None:
        if square:
            raise DataError(
                f"{path} is marked format=pt, and the module does not record whether "
                f"{listed(sorted(square))} is transposed in PyTorch: export the module again, or {_UNMARK}"
            )
        return set()
    linear = matrices.keys() & names.linear
    turned = {name for name in linear if outlines[name].shape == matrices[name][::-1]}
    unturned = sorted(name for name in linear - turned if outlines[name].shape == matrices[name])
    if unturned and square & turned:
        raise DataError(
            f"{path} is marked format=pt, but holds {listed(unturned[:3])} as [n_in, n_out], "
            f"so the square {listed(sorted(square & turned)[:3])} could lie either way: {_UNMARK}"
        )
    return turned
