"""save_pretrained: a Session's language model, with its adapters merged, as transformers' files."""

import logging
import os
from pathlib import Path

import numpy as np

from ...frontend.analysis.parameter_info import storages, trainable
from ...frontend.graph import Graph
from ...frontend.nn.adapters import factor_names
from ...frontend.pretrained.source import read_json, source_of
from ...frontend.pretrained.weights import list_weights
from ...frontend.provenance import Base, provenance_of
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, GraphError, InputError
from ...ir.support.files import PathLike, as_path, file_errors
from ...train.checkpoint.tensor_file import Outline, Tensors, read_tensors
from ...train.session import Session
from .peft_config import CONFIG_FILE, WEIGHTS_FILE
from .writing import as_json, write_by_leader, write_folder

log = logging.getLogger("gradkiln")

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)
# Beside these, a reader would take other weights than the ones that are written.
_IN_THE_WAY = ("model.safetensors.index.json", CONFIG_FILE, WEIGHTS_FILE)
_WEIGHTS = "model.safetensors"
_MERGED_AT_ONCE = 1 << 22


def save_pretrained(session: Session, folder: PathLike, *, dtype: str = "fp32") -> None:
    """Writes a model from `gk.load_pretrained` as `transformers` loads it, with any adapters merged.

    The base's configuration, generation settings and tokenizer go along. A `dtype` of "bf16" or "fp16"
    rounds the weights to half the size. One weight at a time is in host memory. On a failure the old
    files stay.
    """
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise InputError(f"save_pretrained needs a dtype among {list(_DTYPES)}, but got {dtype!r}")
    # It gives NumPy a bfloat16. Not at the top, since a process that only runs modules may lack it.
    import ml_dtypes  # noqa: F401

    stored = np.dtype(_DTYPES[dtype])
    write_by_leader(session, "save_pretrained", lambda g: _write(session, g, as_path(folder), stored))


def _write(session: Session, g: Graph, folder: Path, dtype: np.dtype) -> None:
    known = provenance_of(g)
    if not (base := known.base):
        raise GraphError(
            "save_pretrained needs a graph from gk.load_pretrained, which knows the model's configuration. "
            "For any other, use gk.save_adapter or save_checkpoint"
        )
    _check_folder(folder, g, base)
    factors = {name for weight in known.adapters for name in factor_names(weight)}
    if others := [name for name in trainable(g) if name not in base.names and name not in factors]:
        log.warning("%s are no part of %s, and are not saved in %s", listed(others), base.name, folder)
    ours, buffers = {theirs: name for name, theirs in base.names.items()}, _buffers(g, base)
    outlines = {theirs: Outline(g.parameters[name].shape, dtype.name) for theirs, name in ours.items()}

    def read(name: str) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return (
                buffers[name]
                if name in buffers
                else _merged(session, g, ours[name]).astype(dtype, copy=False)
            )

    tensors = Tensors(outlines | Tensors.of(buffers).outlines, read)
    write_folder(folder, _small_files(base, dtype.name), _WEIGHTS, tensors)


def _check_folder(folder: Path, g: Graph, base: Base) -> None:
    """The base's own will do, since the graph keeps the files that are replaced open."""
    is_own = os.path.realpath(folder) == os.path.realpath(base.folder)
    if is_own and {"int8", "nf4"}.intersection(storages(g).values()):
        raise DataError(
            f"{folder} holds the base model, whose exact weights the quantised ones would replace: "
            "use another folder"
        )
    if (is_own and base.from_hub) or (folder / _WEIGHTS).is_symlink():
        raise DataError(f"{folder} shares its files, as the Hub's cache does: use another folder")
    if found := [name for name in _IN_THE_WAY if (folder / name).exists()]:
        raise DataError(
            f"{folder} holds {found[0]}, which would not belong to this model: use another folder"
        )


def _merged(session: Session, g: Graph, name: str) -> np.ndarray:
    values = session.read_param(name)
    if adapter := provenance_of(g).adapters.get(name):
        a, b = (session.read_param(each).astype("float64") for each in factor_names(name))
        left, right = (a.T, b.T) if adapter.inputs_first else (b, a)
        values = np.require(values, requirements=["C", "W"])
        rows, step = values.reshape(len(left), -1), max(1, _MERGED_AT_ONCE // right.shape[1])
        for start in range(0, len(rows), step):
            rows[start : start + step] += adapter.alpha / adapter.rank * left[start : start + step] @ right
    return values


def _buffers(g: Graph, base: Base) -> dict[str, np.ndarray]:
    """Those in the base's files that the import turned into constants."""
    fixed = provenance_of(g).fixed
    stored = list_weights(source_of(base)) if fixed else {}
    return {name: read_tensors(stored[name].file.path)[0][name] for name in fixed if name in stored}


def _small_files(base: Base, dtype: str) -> dict[str, bytes]:
    config = read_json(base.folder / "config.json")
    # The code that it names was not run, and does not go along.
    config.pop("auto_map", None)
    files = {"config.json": as_json(config | {"dtype": dtype, "torch_dtype": dtype})}
    source = source_of(base)
    for name in ("generation_config.json", *_TOKENIZER_FILES):
        if path := source.find_if_reachable(name):
            with file_errors(f"cannot read {path}"):
                files[name] = path.read_bytes()
    if files.keys().isdisjoint(_TOKENIZER_FILES):
        log.warning("no tokenizer of %s was found, so none is saved with it", base.name)
    return files
