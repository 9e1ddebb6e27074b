"""How attention on cooperative matrices is cut up, and where its tiles lie in shared memory."""

from dataclasses import dataclass

from ....ir.types import round_up
from ...tir.views import Attention
from .tiles import FLOATS, Tile


def padded(width: int) -> int:
    """Of a head, to whole matrices of any shape."""
    return round_up(width, 16)


@dataclass(frozen=True)
class Tiling:
    """A block owns a run of rows (queries, or keys for their gradients) and meets the other side in tiles.

    subgroups  of a block
    rows       of one subgroup
    other      the length of the other side's tile
    step       how much of that tile a subgroup scores at once
    team       the threads that share one query's scores
    shape      the device's m, n and k
    lanes      the device's threads in a subgroup
    """

    subgroups: int
    rows: int
    other: int
    step: int
    team: int
    shape: tuple[int, int, int]
    lanes: int

    @property
    def own(self) -> int:
        return self.subgroups * self.rows

    def patch(self, view: Attention) -> tuple[int, int]:
        """The queries and the keys that a subgroup scores at once."""
        return (self.step, self.rows) if view.owns_keys else (self.rows, self.step)

    def others(self, view: Attention) -> tuple[Tile, Tile]:
        """The keys and the values, or the queries and the result's gradient."""
        first = Tile(self.other, padded(view.dim))
        return first, Tile(self.other, padded(view.value_dim), start=first.cells)

    def factors(self) -> Tile:
        """A matrix whose rows each repeat one number, to scale sums by."""
        return Tile(self.rows, self.shape[1], FLOATS)

    def results(self, width: int) -> Tile:
        return Tile(self.rows, 16 if padded(width) % 32 else 32, FLOATS)

    def scratch(self, view: Attention) -> int:
        """A subgroup's cells. They hold the scores, then the weights, and at last the results."""
        scores, weights = Tile(*self.patch(view), FLOATS).cells, Tile(*self.patch(view)).cells
        during = max(scores, weights + self.factors().cells) if view.forward else 2 * scores
        return max(during, self.results(32).cells)

    def cells(self, view: Attention) -> int:
        """The block's own rows pass through all of them first."""
        sweeping = sum(tile.cells for tile in self.others(view)) + self.subgroups * self.scratch(view)
        return max(sweeping, Tile(self.own, padded(max(view.dim, view.value_dim))).cells)
