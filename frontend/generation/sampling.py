"""Choosing the next token on the device.

Each part is a small graph of its own that changes the scores where they lie, so that a model is compiled once
however its tokens are chosen.
"""

import math

from ..graph import Graph
from ..tensor import Tensor
from . import state
from .state import finished, kept

NO_TOKEN = -1
PENALIZE, TOP_K, TOP_P, LIKELIEST, DRAW = CHOOSERS = "penalize", "top_k", "top_p", "likeliest", "draw"

# A cut-off is found by narrowing its range so many times, to one of so many parts: to 24 bits in all.
_ROUNDS, _PARTS = 6, 16
# No noise that 22 random bits make lifts a token from this far below the likeliest.
_OUT_OF_REACH = -32.0


def chooser_graph(kind: str, batch: int, capacity: int, vocabulary: int) -> Graph:
    """LIKELIEST and DRAW write the next token of each row whose prompt has ended, and move the position on.

    That is NO_TOKEN where the row's scores give no odds.
    """
    g = Graph()
    scores, tokens = (
        kept(g, state.SCORES, (batch, vocabulary)),
        kept(g, state.TOKENS, (capacity, batch), "int32"),
    )
    following = kept(g, state.FOLLOWING, (), "int32")
    written = following - kept(g, state.LENGTHS, (batch, 1), "int32")
    largest = g.max(scores, -1, True)
    scaled = (scores - largest) / kept(g, state.TEMPERATURE)
    if kind in (LIKELIEST, DRAW):
        # The largest of the scores plus Gumbel noise is a draw from their softmax.
        ranked = scores if kind == LIKELIEST else scaled - g.log(-g.log(_uniform(g, scores, following - 1)))
        chosen = g.where(g.abs(largest) < math.inf, g.argmax(ranked, -1, True), NO_TOKEN)
        is_next = g._emit("and", g.equal(g._iota(capacity, 1), following), g.transpose(written) > -1)
        new = g.where(is_next, g.transpose(chosen), tokens)
        return finished(g, position=g._write_state(g.maximum(following, 0), tokens, new))
    nothing = g._full(0, "int32")
    if kind == PENALIZE:
        seen, last = (
            kept(g, state.SEEN, scores.shape, "int32"),
            g._emit("take", tokens, following - 1, axis=0),
        )
        now_seen = g.where(g.equal(g._iota(vocabulary), last[:, None]), 1, seen)
        nothing, penalty = g._write_state(nothing, seen, now_seen), kept(g, state.PENALTY)
        new = g.where(now_seen > 0, g.where(scores < 0, scores * penalty, scores / penalty), scores)
        new = g.where(g.maximum(written, 0) < kept(g, state.BANS, (vocabulary,), "int32"), -math.inf, new)
    else:
        weights = g._full(1.0, shape=scores.shape) if kind == TOP_K else g.exp(scaled)
        wanted = kept(g, state.TOP_K) if kind == TOP_K else g.sum(weights, -1, True) * kept(g, state.TOP_P)
        new = g.where(scaled < _cut_off(g, scaled, weights, wanted), -math.inf, scores)
    return finished(g, spare=g._write_state(nothing, scores, new))


def _uniform(g: Graph, like: Tensor, position: Tensor) -> Tensor:
    """Strictly between 0 and 1. They depend on the seed, the position, the row and the token alone."""
    stream, seed = g._full(0, "int32"), kept(g, state.SEED, (), "int32")
    bits = g._emit("random_bits", seed, position, stream, g._iota(*like.shape))
    return (g.cast(g._emit("quotient", bits, g._full(2**9, "int32")), "float32") + 0.5) * 2.0**-22


def _cut_off(g: Graph, scores: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """The least of the fewest highest scores whose weights add up to `wanted`. Ties stay together.

    The highest score of each row is zero. A search for the cut-off takes the place of a sort.
    """
    cut = g.maximum(g.min(scores, -1, True), _OUT_OF_REACH)
    step, parts = -cut, g.cast(g._iota(_PARTS) + 1, "float32")
    for _ in range(_ROUNDS):
        step = step / _PARTS
        tried = cut + step * parts
        above = g.sum(g.where(scores[:, None] < tried[..., None], 0.0, weights[:, None]), -1)
        cut = g.max(g.where(above < wanted, cut, tried), -1, True)
    return cut
