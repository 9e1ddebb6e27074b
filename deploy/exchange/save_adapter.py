"""save_adapter: a Session's adapters, and what trained beside them, as peft's files."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ...frontend.analysis.parameter_info import trainable, written
from ...frontend.graph import Graph
from ...frontend.importers.torch_names import COUNT_OF_BATCHES
from ...frontend.nn.adapters import factor_names
from ...frontend.provenance import provenance_of
from ...ir.support.errors import DataError, GraphError
from ...ir.support.files import PathLike, as_path
from ...train.checkpoint.tensor_file import Tensors
from ...train.session import Session
from .peft_config import CONFIG_FILE, WEIGHTS_FILE, options_for
from .peft_layout import PREFIX, WRAPPED, Layout, layer_of
from .writing import as_json, write_by_leader, write_folder


def save_adapter(session: Session, folder: PathLike) -> None:
    """Writes what peft and `gk.load_adapter` read. On a failure the old files stay."""
    write_by_leader(session, "save_adapter", lambda g: _write(session, g, as_path(folder)))


def _write(session: Session, g: Graph, folder: Path) -> None:
    known, layout = provenance_of(g), Layout(g)
    if not known.adapters:
        raise GraphError("the Session's graph has no adapters: call gk.nn.lora before building it")
    if (folder / "config.json").exists():
        raise DataError(
            f"{folder} holds a model, which an adapter beside it would change: use another folder"
        )
    arrays, adapters = {}, {}
    for weight, adapter in known.adapters.items():
        a, b = map(session.read_param, factor_names(weight))
        for name in layout.names(weight):
            adapters[layer_of(name)] = adapter
            for role, values in zip(layout.roles(name), layout.to_peft(name, (a, b)), strict=True):
                arrays[PREFIX + layer_of(name) + role] = values
    factors = {name for weight in known.adapters for name in factor_names(weight)}
    statistics = set(written(g))
    changed = {*trainable(g), *known.beside_adapters, *statistics} - factors
    beside = [name for name, parameter in layout.parameters.items() if parameter in changed]
    saved = _saved_whole(layout, [x for x in beside if layout.parameters[x] not in statistics], adapters)
    arrays |= _whole(session, layout, beside, saved, adapters)
    options = options_for(adapters, layout.layers(), saved, known.base)
    within = tuple(f"{layer}." for layer in saved)
    biased = {layer_of(name) for name in beside if name.endswith(".bias") and not name.startswith(within)}
    options["bias"] = "all" if biased - adapters.keys() else "lora_only" if biased else "none"
    write_folder(folder, {CONFIG_FILE: as_json(options)}, WEIGHTS_FILE, Tensors.of(arrays))


def _saved_whole(layout: Layout, beside: list[str], adapted: Collection[str]) -> set[str]:
    """Biases apart, peft keeps whole layers, and finds them by how their names end."""
    owners = {layer_of(x): x for x in beside if layer_of(x) not in adapted and not x.endswith(".bias")}
    for layer, name in owners.items():
        if not layer or any(f".{layer}." in f".{each}." for each in adapted):
            raise GraphError(
                f"peft cannot keep {name!r}, since it keeps whole layers and the one that holds this has "
                "adapters inside: use save_checkpoint, or leave it frozen"
            )
    found = {each for each in layout.layers() if any(f".{each}".endswith(f".{layer}") for layer in owners)}
    return {layer for layer in found if not any(layer.startswith(f"{outer}.") for outer in found)}


def _whole(
    session: Session, layout: Layout, beside: list[str], saved: set[str], adapted: Collection[str]
) -> Iterator[tuple[str, np.ndarray]]:
    within = tuple(f"{layer}." for layer in saved)
    for name, parameter in layout.parameters.items():
        if name in beside or name.startswith(within):
            layer, _, last = name.rpartition(".")
            key = f"{PREFIX}{layer}{WRAPPED * (layer in adapted)}.{last}"
            yield key, layout.turned(parameter, session.read_param(parameter))
            # peft wants every entry of a layer that it keeps whole. With a momentum, nothing reads this one.
            if last == "running_mean" and name.startswith(within):
                yield f"{PREFIX}{layer}.{COUNT_OF_BATCHES}", np.zeros((), "int64")
