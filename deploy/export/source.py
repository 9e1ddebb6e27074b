"""A model to export, and its weights."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...frontend.analysis import graph_info, parameter_info
from ...frontend.analysis.traversal import ordered
from ...frontend.graph import Graph
from ...ir.support.errors import DeviceError
from ...ir.support.imports import import_compiler
from ...train.build.bounds import Bounds
from ...train.build.tuning_records import Records
from ..module.contents import Values, Weight


class Source(NamedTuple):
    """A model to export. `read` gives the values of the weights that it is asked for, all or none.

    `seed` and `draws` are where its random operators stand, and `seen` the named sizes that it has run at,
    the latest last. `trained` is empty unless it trains. `bounds` and `storages` are those of its Session.
    """

    graph: Graph
    precision: str
    read: Callable[[Sequence[Weight]], Values]
    records: Records
    seed: int = 0
    draws: int = 0
    seen: Iterable[Mapping[str, int]] = ()
    trained: Collection[str] = ()
    bounds: Bounds | None = None
    storages: Mapping[str, str] = {}


def weights_of(graph: Graph, outputs: Sequence[int], storages: Mapping[str, str]) -> tuple[Weight, ...]:
    tensors = graph_info.output_tensors(graph)
    nodes = set(ordered(graph, [tensors[index] for index in outputs], training=False))
    written = set(parameter_info.written(graph, nodes))
    return tuple(
        Weight(name, x.shape, name in written, storages.get(name))
        for name, x in graph.parameters.items()
        if x in nodes
    )


def need_compiler() -> None:
    try:
        import_compiler()
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"exporting needs the compiler ({error}): install gradkiln's dependencies"
        ) from None
