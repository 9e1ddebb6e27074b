"""Weights that replace a model's own."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...frontend.importers.torch_names import TorchNames
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import PathLike, as_path
from ...ir.types import TensorType
from ...train.checkpoint import contents
from ...train.checkpoint.torch_weights import converted
from ...train.engine.arrays import as_held
from .array_files import read_file
from .contents import Values, Weight, values_of

Weights = Mapping[str, Any] | PathLike

_MOST_PROBLEMS = 40


def fitted(
    given: Weights, weights: Sequence[Weight], unused: Collection[str], names: TorchNames | None
) -> Values:
    """A value for each weight, or an error that names all that is wrong. State may be left out."""
    in_file = isinstance(given, str | os.PathLike)
    arrays: Any = given
    left_out: Collection[str] = ()
    if isinstance(given, str | os.PathLike):
        arrays = read_file(as_path(given))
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
