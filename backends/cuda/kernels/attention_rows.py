"""Numbers that belong to a query or to a key, as each of a thread's scores needs them."""

import itertools
from collections.abc import Callable, Mapping

from ...tir.index import Index, below
from ...tir.writer import Expr
from .attention_sweep import Sweep
from .instructions import address, do

# How to find a row's float32, from the query's head and the row; and a factor for it.
Source = tuple[Callable[[Index, Index], Expr], float]


class OwnRows:
    """Those of the thread's two rows. `read` gives one for each of some cells, by default all."""

    def __init__(self, sweep: Sweep, sources: Mapping[str, Source]) -> None:
        self._cells, head, real = sweep.cells, sweep.route.head, sweep.math.real
        self._values = {
            name: [
                sweep.writer.let(find(head, row) if unit == 1 else find(head, row) * real(unit))
                for row in sweep.rows
            ]
            for name, (find, unit) in sources.items()
        }

    def read(self, name: str, cells: range | None = None) -> list[Expr]:
        return [self._values[name][i // 2 % 2] for i in cells or self._cells]


class StreamedRows:
    """A warp finds them a trip early, and shares them out through memory of its own."""

    def __init__(self, sweep: Sweep, sources: Mapping[str, Source]) -> None:
        assert len(sources) == sweep.geometry.statistics
        self.sweep, self.writer, self._sources = sweep, sweep.writer, sources
        self.lane, self.width = sweep.panels.lane, sweep.settings.width
        self._places = list(itertools.product(range(0, self.width, 32), sources))
        if sources:
            self._loaded = self.writer.array(len(self._places))
            self._load(Index())

    def _load(self, trip: Index) -> None:
        with self.writer.when(below(trip, self.sweep.feed.trips)):
            step = self.sweep.route.step(trip)
            for i, (first, name) in enumerate(self._places):
                self._loaded[i] = self._sources[name][0](step.query_head, step.start + first + self.lane)

    def _at(self, name: str, place: Index) -> Expr:
        row = self.sweep.panels.warp * len(self._sources) + list(self._sources).index(name)
        return self.sweep.panels.at((row * self.width + place) * 4 + self.sweep.geometry.statistics_at)

    def advance(self, trip: Index) -> None:
        """They are stored so that each lane's come in runs of four."""
        if not self._sources:
            return
        lane, real = self.lane, self.sweep.math.real
        place = lane // 16 * 16 + lane % 8 // 2 * 4 + lane // 8 % 2 * 2 + lane % 2
        do(self.writer, "sync_warp")
        for i, (first, name) in enumerate(self._places):
            unit = self._sources[name][1]
            value = self._loaded[i] if unit == 1 else self._loaded[i] * real(unit)
            do(self.writer, "store_single", self._at(name, place + first), value)
        do(self.writer, "sync_warp")
        self._load(trip + 1)

    def read(self, name: str, cells: range | None = None) -> list[Expr]:
        """The cells come in whole eights."""
        cells = cells or self.sweep.cells
        values = self.writer.array(len(cells) // 2)
        for i in range(0, len(cells), 8):
            source = self._at(name, self.lane % 4 * 4 + 2 * cells[i])
            do(self.writer, "load_quad", address(values, i // 2), source)
        return [values[i // 4 * 2 + i % 2] for i in range(len(cells))]
