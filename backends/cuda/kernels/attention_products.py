"""The two products that attention is made of, by mma.sync or by wgmma.

With either, a warp has 16 of the block's own rows, and its sums have just the layout that the next product's
left operand needs. `dots` and `accumulate` start products, whose sums may be read after `wait`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from ...tir.index import Index
from ...tir.writer import Array, Expr
from .attention_tiling import Geometry
from .instructions import address, descriptor_address, do
from .panels import ROW_BYTES, Panels, Tile


class Weighted(NamedTuple):
    """The rows of the streamed tile at `offset`, to be added to `sums` with these weights."""

    sums: Array
    weights: Array
    offset: Index


class WarpProducts:
    """By mma.sync, which has finished when it returns."""

    def __init__(self, geometry: Geometry, panels: Panels) -> None:
        self.panels, self.writer, self.own, self.streamed = (
            panels,
            panels.writer,
            geometry.own,
            geometry.streamed,
        )
        self.columns = geometry.columns

    def dots(self, offsets: Sequence[Index]) -> list[Array]:
        """For each owned tile, of the warp's rows with all rows of the streamed tile at its offset."""
        return [self._dots(owned * self.own.nbytes, offset) for owned, offset in enumerate(offsets)]

    def _dots(self, owned: int, offset: Index) -> Array:
        panels, format = self.panels, self.own.format
        sums = panels.zeros(self.streamed.rows // 2)
        for k in range(0, self.own.chunks, 4):
            lefts = [panels.left(self.own, owned, panels.warp * 16, k + i) for i in (0, 2)]
            for n in range(0, self.streamed.rows, 8):
                right = panels.right(self.streamed, offset, Index.of(n), k)
                panels.multiply(format, sums, n // 2, lefts[0], right[:2])
                panels.multiply(format, sums, n // 2, lefts[1], right[2:])
        return sums

    def accumulate(self, parts: Sequence[Weighted]) -> None:
        panels, format = self.panels, self.own.format
        for sums, weights, offset in parts:
            for k in range(0, self.streamed.rows, 32):
                words = panels.words([weights[k // 2 + i] for i in range(16)], format)
                for n in range(0, self.columns, 8):
                    right = panels.right(self.streamed, offset, Index.of(n), k // 8, turned=True)
                    panels.multiply(format, sums, n // 2, words[:4], right[:2])
                    panels.multiply(format, sums, n // 2, words[4:], right[2:])

    def wait(self, results: Sequence[Array], later: int = 0) -> None:
        """For all products but the last `later`."""


class GroupProducts(WarpProducts):
    """By wgmma, which four warps start together and which runs beside what they do next.

    The owned rows are read from shared memory every time. Held in registers they would be a little faster,
    but ptxas 13.0 overwrites a register operand of wgmma that does not change from trip to trip.
    """

    def __init__(self, geometry: Geometry, panels: Panels, group: Index) -> None:
        super().__init__(geometry, panels)
        self._group = group
        self._base = self.writer.let(descriptor_address(panels.at(0)))

    def dots(self, offsets: Sequence[Index]) -> list[Array]:
        do(self.writer, "begin_products")
        return super().dots(offsets)

    def _dots(self, owned: int, offset: Index) -> Array:
        sums, rows = self.writer.array(self.streamed.rows // 2), self._group * 64 * ROW_BYTES + owned
        for chunk in range(0, self.own.chunks, 2):
            sides = self._columns(self.streamed, offset, chunk), self._columns(self.own, rows, chunk)
            variant = [self.own.format, self.streamed.rows, "next" if chunk else "first"]
            do(self.writer, "group_product", address(sums, 0), *sides, variant=variant)
        do(self.writer, "commit_products")
        return sums

    def accumulate(self, parts: Sequence[Weighted]) -> None:
        rows, variant = self.streamed.rows, [self.own.format, self.columns, "weighted"]
        packed = [self._packed(part.weights) for part in parts]
        self._settle([*packed, *(part.sums for part in parts)])
        do(self.writer, "begin_products")
        for (sums, _, offset), words in zip(parts, packed, strict=True):
            for k in range(0, rows, 16):
                right = self._descriptor(offset + k * ROW_BYTES, rows * ROW_BYTES)
                left = [words[k // 4 + i] for i in range(4)]
                do(self.writer, "group_product", address(sums, 0), right, *left, variant=variant)
        do(self.writer, "commit_products")

    def wait(self, results: Sequence[Array], later: int = 0) -> None:
        do(self.writer, "await_products", variant=[later])
        self._settle(results)

    def _packed(self, weights: Array) -> Array:
        values = [weights[i] for i in range(self.streamed.rows // 2)]
        words = self.writer.array(len(values) // 2, "uint32")
        for i, word in enumerate(self.panels.words(values, self.own.format)):
            words[i] = word
        return words

    def _descriptor(self, offset: Index, between_panels: int = 16) -> Expr:
        """Its lower word: an address and a distance, both over 16."""
        return self._base + tirx.Cast("uint32", self.writer.index(offset // 16 + (between_panels << 12)))

    def _columns(self, tile: Tile, offset: Index, chunk: int) -> Expr:
        return self._descriptor(offset + chunk // 8 * tile.rows * ROW_BYTES + chunk % 8 * 16)

    def _settle(self, arrays: Sequence[Array]) -> None:
        for each in arrays:
            variant = [each.buffer.dtype, int(each.buffer.shape[0])]
            do(self.writer, "settle", address(each, 0), variant=variant)
