"""A recording that works on other libraries' tensors, wherever they lie in each run."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...runtime import Call, Memory, moved

if TYPE_CHECKING:
    from .graph import Replay

# A caching allocator gives a loop the same few addresses in turn, and each set is worth a graph of its own
# where changing between them would take more than so many of the driver's calls.
_FEW_MOVES = 8
_MOST_GRAPHS = 4


@dataclass(eq=False)
class _Graph:
    replay: "Replay"
    addresses: list[int]


class MovingReplay:
    def __init__(
        self, record: Callable[[Sequence[Call]], "Replay"], calls: Sequence[Call], ports: Sequence[Memory]
    ) -> None:
        self._record, self._calls, self._ports = record, calls, ports
        self._graphs: list[_Graph] = []
        self._lock = threading.Lock()
        uses = defaultdict(list)
        for number, call in enumerate(calls):
            for parameter, region in enumerate(call.regions):
                uses[region.memory].append((number, parameter, region.offset))
        self._uses = [uses[port] for port in ports]

    def __call__(self, addresses: list[int]) -> None:
        with self._lock:
            for graph in self._graphs:
                if graph.addresses == addresses:
                    return graph.replay()
            self._graph_for(addresses).replay()

    def _graph_for(self, addresses: list[int]) -> _Graph:
        choices = [(graph, self._changed(graph, addresses)) for graph in self._graphs]
        graph, changed = min(choices, key=lambda choice: self._moves(choice[1]), default=(None, []))
        if graph is None or (self._moves(changed) > _FEW_MOVES and len(self._graphs) < _MOST_GRAPHS):
            homes = {port: Memory(at, port.nbytes) for port, at in zip(self._ports, addresses, strict=True)}
            self._graphs.append(_Graph(self._record(moved(self._calls, homes)), addresses))
            return self._graphs[-1]
        pointers = defaultdict(list)
        for port in changed:
            for number, parameter, offset in self._uses[port]:
                pointers[number].append((parameter, addresses[port] + offset))
        # Unknown, should this be interrupted.
        graph.addresses = [0] * len(addresses)
        graph.replay.move(pointers)
        graph.addresses = addresses
        return graph

    def _changed(self, graph: _Graph, addresses: list[int]) -> list[int]:
        return [n for n, (old, new) in enumerate(zip(graph.addresses, addresses, strict=True)) if old != new]

    def _moves(self, ports: list[int]) -> int:
        return sum(len(self._uses[port]) for port in ports)
