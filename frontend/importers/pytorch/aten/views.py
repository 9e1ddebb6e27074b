"""PyTorch's strided views, windows and diagonals, and the operators that write through them."""

from ....arguments import as_axis
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter, each
from .strides import Layout


def _layouts(c: Call) -> tuple[Layout, Layout]:
    """The operand's, as PyTorch holds it, and the one that is asked for."""
    held = c.node.args[0].meta["val"]
    own = Layout(c.x.shape, tuple(map(c.size, held.stride())), c.size(held.storage_offset()))
    offset = own.offset if c["storage_offset"] is None else c["storage_offset"]
    wanted = Layout(tuple(c["size"]), tuple(c["stride"]), offset)
    refuse_unless(
        own.holds(wanted),
        "it may reach memory that is no part of its operand: call .contiguous() on that first",
    )
    return own, wanted


def _as_strided(c: Call) -> Tensor:
    own, wanted = _layouts(c)
    if (own.shape, own.offset) == (wanted.shape, wanted.offset) and all(
        size == 1 or a == b for size, a, b in zip(own.shape, own.strides, wanted.strides, strict=True)
    ):
        return c.x
    return wanted.read_from(c.g, own.laid_out(c.g, c.x), own.offset)


def _as_strided_scatter(c: Call) -> Tensor:
    g, (own, wanted) = c.g, _layouts(c)
    refuse_unless(not (own.repeats or wanted.repeats), "writing one place several times is not supported")
    start = wanted.offset - own.offset

    def in_memory(x: Tensor) -> Tensor:
        return g.pad(wanted.laid_out(g, x), (start, own.span() - start - wanted.span()))

    written = in_memory(g.broadcast_to(g.scalar(True, "bool"), wanted.shape))
    memory = g.where(written, in_memory(c.tensor("src", c.dtype)), own.laid_out(g, c.x))
    return own.read_from(g, memory, own.offset)


def _unfold(c: Call) -> Tensor:
    if not c.x.shape:
        return c.x[None]
    return c.g._unfolded(c.x, as_axis(c["dimension"], c.x), c["size"], c["step"])


def _unfold_backward(c: Call) -> Tensor:
    if not c.shape:
        return c.g.reshape(c.x, ())
    x = c.g._folded(c.x, c["dim"] % len(c.shape), c["step"])
    return c.g.pad(x, [(0, size - own) for size, own in zip(c.shape, x.shape, strict=True)])


def _diagonal_scatter(c: Call) -> Tensor:
    g, x, where = c.g, c.x, (c["offset"], c["dim1"], c["dim2"])

    def placed(diagonal: Tensor) -> Tensor:
        square = g.diag_embed(diagonal, *where)
        # Either axis may be longer or shorter than the square.
        spare = [(0, size if size != own else 0) for size, own in zip(x.shape, square.shape, strict=True)]
        return g.pad(square, spare)[tuple(slice(size) for size in x.shape)]

    source = c.tensor("src", c.dtype)
    return g.where(placed(g.broadcast_to(g.scalar(True, "bool"), source.shape)), placed(source), x)


VIEWS: dict[str, Converter] = {
    **each("as_strided as_strided_copy", _as_strided),
    "as_strided_scatter.default": _as_strided_scatter,
    **each("unfold unfold_copy", _unfold),
    "unfold_backward.default": _unfold_backward,
    **each("diagonal diagonal_copy", lambda c: c.g.diagonal(c.x, c["offset"], c["dim1"], c["dim2"])),
    "diag_embed.default": lambda c: c.g.diag_embed(c.x, c["offset"], c["dim1"], c["dim2"]),
    "diagonal_scatter.default": _diagonal_scatter,
}
