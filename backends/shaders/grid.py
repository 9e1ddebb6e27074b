"""How a line of blocks is laid on a grid whose axes are short. The code and its dispatch must agree."""

from ...ir.types import ceil_div


def fold(blocks: int, max_grid: int) -> tuple[int, int]:
    """The grid's x and z. Block number z * width + x does nothing if it is past the last."""
    depth = ceil_div(blocks, max_grid)
    return ceil_div(blocks, depth), depth
