"""A Session's first parameter values. Drawing a large model's takes seconds, so threads share it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

import numpy as np

from ...frontend.analysis import parameter_info
from ...frontend.graph import Graph
from ...ir.state.packed import Streamed, stored_words, words_of
from ...ir.support.threads import Workers, core_count
from ...ir.types import TensorType
from ..engine.arrays import as_held

_WORTH_A_THREAD = 2**16  # elements
_MOST_AHEAD = 2**26


def initial_values(
    graph: Graph,
    types: Mapping[str, TensorType],
    seed: int,
    storages: Mapping[str, str],
    meanwhile: Callable[[], None] = lambda: None,
) -> Iterator[tuple[str, np.ndarray]]:
    """As stored words, in no fixed order. A user's own initializers run in order, on the caller's thread.

    After those, `meanwhile` is called there once, while the threads draw as much as may wait in memory.
    """

    def draw(name: str) -> list[tuple[str, np.ndarray]]:
        type, storage, what = types[name], storages.get(name), f"the initial value of {name!r}"
        if isinstance(declared := parameter_info.declared_initial(graph, name), Streamed):
            return [(name, stored_words(declared, type.shape, storage, what))]
        value = parameter_info.initial_value(graph, name, seed)
        return [] if value is None else [(name, words_of(as_held(value, type, storage, what)))]

    waiting = deque[str]()
    for name, type in types.items():
        if type.size >= _WORTH_A_THREAD and parameter_info.has_stock_initializer(graph, name):
            waiting.append(name)
        else:
            yield from draw(name)

    pending, ahead = deque[tuple[int, Future[list[tuple[str, np.ndarray]]]]](), 0
    with Workers(core_count()) as pool:

        def start_more() -> None:
            nonlocal ahead
            while waiting and (not pending or ahead + types[waiting[0]].size <= _MOST_AHEAD):
                size = types[name := waiting.popleft()].size
                pending.append((size, pool.submit(draw, name)))
                ahead += size

        start_more()
        meanwhile()
        while pending:
            size, future = pending.popleft()
            ahead -= size
            yield from future.result()
            start_more()
