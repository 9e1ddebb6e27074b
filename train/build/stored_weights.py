"""Which storage each frozen weight of a Session gets."""

from ...frontend.analysis import parameter_info
from ...frontend.graph import Graph
from ...ir.state.storage import CODE_BITS
from ...ir.support.errors import InputError
from ..engine.state import State


def storages_for(graph: Graph, trained: tuple[str, ...], shared: State | None) -> dict[str, str]:
    """What the graph says, but a shared parameter stays as it is. One that asks for codes must get them."""
    chosen = parameter_info.storages(graph)
    if shared is None:
        return chosen
    changing = {*trained, *parameter_info.written(graph)}
    for name in filter(shared.parameters.__contains__, graph.parameters):
        theirs, own = shared.parameters[name].storage, chosen.pop(name, None)
        if theirs and name in changing:
            raise InputError(
                f"cannot share {name!r}: it changes here, but that Session stores it as {theirs}"
            )
        if own in CODE_BITS and own != theirs:
            raise InputError(
                f"cannot share {name!r}: it is {own} here, but {theirs or 'float32'} in that Session"
            )
        if theirs:
            chosen[name] = theirs
    return chosen
