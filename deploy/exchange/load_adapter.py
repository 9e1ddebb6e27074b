"""load_adapter: peft's files, onto a Graph."""

import os
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from ...frontend.analysis.graph_info import undone_on_error
from ...frontend.analysis.parameter_info import start_from
from ...frontend.graph import Graph
from ...frontend.importers.torch_names import COUNT_OF_BATCHES
from ...frontend.nn.adapters import add_adapters, factor_names
from ...frontend.pretrained.source import Source, open_source, read_json
from ...frontend.provenance import Base, provenance_of
from ...ir.support.checks import listed, type_name
from ...ir.support.errors import DataError, GraphError, InputError
from ...ir.support.files import PathLike, file_errors
from ...ir.types import show
from ...train.checkpoint.tensor_file import Tensors, read_tensors
from .peft_config import CONFIG_FILE, WEIGHTS_FILE, PeftConfig
from .peft_layout import OF_LAYERS, OF_TABLES, PREFIX, WRAPPED, Factors, Layout, layer_of

_Value = TypeVar("_Value")

_IN_THE_HUBS_CACHE = re.compile(r"models--(?:.*--)?([^/\\]+)[/\\]snapshots[/\\]\w+$")
# With bias="all", peft also writes the biases of its two copies of a layer that it keeps whole.
_COPIES = re.compile(r"\.(original_module|modules_to_save)(?=\.)")


def load_adapter(
    graph: Graph, folder: PathLike, *, check_base: bool = True, dropout: bool = True
) -> list[str]:
    """Adds a LoRA adapter of peft's, from a folder or by its name on the Hub, as `gk.nn.lora` adds a new one.

    It can be trained further, with its dropout unless `dropout=False`. `check_base=False` accepts a base
    of another name. A refusal leaves the graph as it was. Gives the names of the new parameters.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"load_adapter needs a Graph, before it is built, but got {type_name(graph)}")
    source, known = open_source(folder), set(graph.parameters)
    path = source.find(CONFIG_FILE)
    if path is None:
        raise DataError(f"{source} has no {CONFIG_FILE}")
    layers = sorted(set(map(layer_of, Layout(graph).parameters)))
    config = PeftConfig(read_json(path), f"the {CONFIG_FILE} of {source}", layers)
    if check_base:
        _check_base(source, config.base, provenance_of(graph).base)
    with undone_on_error(graph):
        try:
            _Loader(graph, source, config).add(dropout)
        except GraphError as error:
            cause = str(error).removeprefix("add_adapters: ")
            raise DataError(f"the adapter {source} does not fit the graph: {cause}") from None
    return [name for name in graph.parameters if name not in known]


def _check_base(source: Source, trained_on: str, base: Base | None) -> None:
    """Models of one family often have the same shapes. A mirror or a download keeps the name's last part."""

    def short(name: str) -> str:
        cached = _IN_THE_HUBS_CACHE.search(name := os.path.realpath(name))
        return (cached[1] if cached else re.split(r"[/\\]", name)[-1]).lower()

    if base and trained_on and ("\0" in trained_on or short(trained_on) != short(base.name)):
        raise DataError(
            f"the adapter {source} is for {trained_on!r}, but the graph is {base.name!r}: "
            "if those are the same weights, pass check_base=False"
        )


def _tensors(source: Source) -> Tensors:
    from safetensors import SafetensorError

    path = source.find(WEIGHTS_FILE)
    if path is None:
        raise DataError(f"{source} has no {WEIGHTS_FILE}. A pickle, such as adapter_model.bin, is never read")
    with file_errors(f"{path} is damaged or is not safetensors", SafetensorError):
        return read_tensors(path)[0]


class _Loader:
    """Weights go by their names in PyTorch until the tied ones are joined."""

    def __init__(self, g: Graph, source: Source, config: PeftConfig) -> None:
        self._g, self._config, self._layout, self._tensors = g, config, Layout(g), _tensors(source)
        self._misfit = f"the adapter {source} does not fit the graph"

    def add(self, dropout: bool) -> None:
        g, layout = self._g, self._layout
        adapted, whole = self._sorted_keys()
        settings = {name: self._config.settings(layer_of(name)) for name in adapted}
        wanted = self._joined(
            {name: x if dropout else x._replace(dropout=0.0) for name, x in settings.items()}
        )
        values = {name: self._read(key, layout.shape(layout.parameters[name])) for name, key in whole.items()}
        # peft stores a table that has an adapter, in case it was resized, but does not train it.
        beside = self._joined(values)
        add_adapters(g, wanted, beside.keys() - wanted.keys())
        for parameter, array in beside.items():
            start_from(g, parameter, layout.turned(parameter, array))
        provenance_of(g).beside_adapters.update(beside)
        for weight, factors in self._joined({name: self._factors(name) for name in adapted}).items():
            for name, array in zip(factor_names(weight), factors, strict=True):
                start_from(g, name, array)

    def _sorted_keys(self) -> tuple[list[str], dict[str, str]]:
        """The weights that have factors, and the key of each parameter that is stored whole."""
        parameters, adapted, whole, unknown = self._layout.parameters, {}, {}, []
        for key in (key for key in self._tensors if not key.endswith(f".{COUNT_OF_BATCHES}")):
            if _COPIES.search(key) and _COPIES.sub("", key) in self._tensors:
                continue
            name = key.removeprefix(PREFIX)
            role = next((role for role in OF_LAYERS + OF_TABLES if name.endswith(role)), None)
            name = f"{name.removesuffix(role)}.weight" if role else name.replace(f"{WRAPPED}.", ".")
            if name not in parameters:
                unknown.append(key)
            elif role:
                adapted[name] = key
            else:
                whole[name] = key
        self._refuse(unknown, "which has no layer for")
        if not adapted:
            raise DataError(f"{self._misfit}: it holds no factors")
        matrices = [x for x in parameters if x.endswith(".weight") and self._layout.shape(parameters[x])[1:]]
        self._refuse([x for x in adapted if x not in matrices], "which has no matrix in")
        targeted = [name for name in matrices if self._config.must_adapt(layer_of(name))]
        self._refuse([x for x in targeted if x not in adapted], "since it has no factors for its targets")
        # With ensure_weight_tying, peft adapts what is tied to a target.
        meant = {parameters[x] for x in adapted if self._config.may_adapt(layer_of(x))}
        self._refuse([x for x in adapted if parameters[x] not in meant], "since its target_modules leave out")
        return list(adapted), whole

    def _refuse(self, names: Collection[str], why: str) -> None:
        if names:
            raise DataError(f"{self._misfit}, {why} {listed(names)}")

    def _read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in self._tensors:
            raise DataError(f"{self._misfit}, since it lacks {key!r}")
        found, dtype = self._tensors.outlines[key]
        if found != shape or not dtype.startswith("float"):
            raise DataError(f"{self._misfit}: {key!r} is {dtype} {show(found)}, not floats of {show(shape)}")
        array = self._tensors[key].astype("float32", copy=False)
        if not np.isfinite(array).all():
            raise DataError(f"{self._misfit}: {key!r} is not finite")
        return array

    def _factors(self, name: str) -> Factors:
        layout, parameters = self._layout, self._g.parameters
        a, b = (np.empty(parameters[x].shape, bool) for x in factor_names(layout.parameters[name]))
        a, b = (
            self._read(PREFIX + layer_of(name) + role, like.shape)
            for role, like in zip(layout.roles(name), layout.to_peft(name, (a, b)), strict=True)
        )
        return layout.from_peft(name, (a, b))

    def _joined(self, by_name: Mapping[str, _Value]) -> dict[str, _Value]:
        """By parameter. In peft tied layers may part, but here they are one."""
        joined = {self._layout.parameters[name]: value for name, value in by_name.items()}
        for parameter, value in joined.items():
            names = self._layout.names(parameter)
            if names[1:] and not all(name in by_name and _same(by_name[name], value) for name in names):
                raise DataError(
                    f"{self._misfit}, where {listed(names)} are one parameter, since it changes them "
                    "differently: train it with ensure_weight_tying=True, or merge it in peft"
                )
        return joined


def _same(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(_same, first, second))
    return np.array_equal(np.asarray(first), np.asarray(second))
