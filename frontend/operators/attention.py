"""Attention, rotary position embedding and the key/value cache, all on [batch, heads, seq, dim]."""

from typing import TYPE_CHECKING

import numpy as np

from ...ir.ops import OPS
from ...ir.ops.base import with_size
from ...ir.types import TensorType
from ..arguments import as_flag, as_int, as_real, need
from ..recorder import Recorder, operator
from ..sizes import Size, is_int, is_size, names_in
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

# The base of the usual frequencies, or a frequency for each pair of lanes.
Theta = float | tuple[float, ...]

_HEADS_FIRST = 0, 2, 1, 3


def frequencies(half: int, theta: Theta) -> np.ndarray:
    return np.array(theta) if isinstance(theta, tuple) else theta ** (-np.arange(half) / half)


def rope_table(sines: bool, length: int, half: int, theta: Theta, offset: int) -> np.ndarray:
    """Worked out in float64, since a float32 angle is coarse at a late position."""
    angles = (offset + np.arange(length))[:, None, None] * frequencies(half, theta)
    return (np.sin(angles) * [[-1], [1]] if sines else np.cos(angles)).astype("float32")


class Attention(Recorder):
    def _position(self, position: Operand) -> Tensor:
        position = self._tensor(position, "int32")
        need(position.dtype == "int32" and position._type.size == 1, "a position of one integer", position)
        return self._reshape(position, ())

    @operator
    def attention(
        self: "Graph",
        q: Operand,
        k: Operand,
        v: Operand,
        causal: bool = False,
        window: int | None = None,
        mask: Operand = None,
        scale: float | None = None,
        offset: Operand = 0,
        dropout: float = 0.0,
        bias: Operand = None,
        softcap: float | None = None,
        segments: Operand = None,
    ) -> Tensor:
        """`softmax(scale * q @ k.T + bias) @ v`, without storing the scores. `k`, `v` may have fewer heads.

        Query `i` stands at position `offset + i`, where `offset` is an int or a tensor of one integer.
        With `causal` it sees the keys up to its position, and with `window` those less than that far away.
        It sees a key only where the bool `mask`, which broadcasts to [batch, heads, queries, keys], is true,
        and where their ids in `segments`, integers of [batch, seq], are equal. A query that sees no key gives
        zeros. `scale` is `1 / sqrt(dim)` by default. With `softcap`, a score `s` becomes
        `softcap * tanh(s / softcap)` before the bias is added. `bias` broadcasts like the mask, hides a key
        with -inf, and has a gradient, for which alone scores are stored. `dropout` acts on the weights in
        training.
        """
        q, k, v = self._float(q), self._float(k), self._float(v)
        masks = [] if mask is None else [self._tensor(mask)]
        need(mask is None or masks[0].dtype == "bool", "a bool mask (floats go in `bias`)", *masks)
        biases = [] if bias is None else [self._float(bias)]
        OPS["attention"].infer(*(x._type for x in (q, k, v, *masks, *biases)))
        causal, window = as_flag(causal, "causal"), 0 if window is None else as_int(window, "window", 1)
        attrs = {"scale": q.shape[3] ** -0.5 if scale is None else as_real(scale, "scale")}
        if softcap is not None:
            attrs["softcap"] = as_real(softcap, "softcap")
            need(attrs["softcap"] > 0, "a positive softcap", softcap)
        dropout = as_real(dropout, "dropout", 0, 1)
        if segments is not None:
            ids = self._tensor(segments, "int32")
            fits = ids.dtype == "int32" and ids.shape in [(q.shape[0], k.shape[2]), (1, k.shape[2])]
            need(
                fits and q.shape[2] == k.shape[2], "segments of one integer for each query and key", ids, q, k
            )
            masks.append(self.equal(ids[:, None, :, None], ids[:, None, None]))
        if not (is_int(offset) and offset == 0):
            ahead = self._iota(1, k.shape[2]) - (self._iota(q.shape[2], 1) + self._position(offset))
            masks += [ahead < 1] if causal else []
            masks += [self.abs(ahead) < window] if window else []
            causal, window = False, 0
        while len(masks) > 1:
            masks.append(self._emit("and", masks.pop(), masks.pop()))
        extras = [self._reshape(each, (1,) * (4 - len(each.shape)) + each.shape) for each in masks + biases]
        attrs |= {"causal": causal, "window": window}
        whole = self._emit("attention", q, k, v, *extras, **attrs)
        if not dropout:
            return whole
        seeds = self._random_bits((*q.shape[:2], 1, 1))
        dropped = self._emit("attention", q, k, v, *extras, seeds, **attrs, dropout=dropout)
        return self._node("by_mode", (dropped, whole), whole._type)

    @operator
    def rope(self: "Graph", x: Operand, theta: float = 10000.0, offset: Operand = 0) -> Tensor:
        """Rotary embedding of [..., seq, dim], pairing lane `j` with lane `j + dim / 2`.

        Row `i` turns by `(offset + i) * theta ** (-2 * j / dim)`. `offset` is an int or a tensor of one.
        """
        x, theta = self._float(x), as_real(theta, "theta")
        need(theta > 0, "a positive theta", theta)
        return self._rope(x, theta, offset)

    @operator
    def _rope(self: "Graph", x: Tensor, theta: Theta, offset: Operand = 0) -> Tensor:
        fits = len(x.shape) >= 2 and not isinstance(x.shape[-1], Size) and x.shape[-1] % 2 == 0
        need(fits, "[..., seq, dim] with a fixed, even dim", x)
        length, half = x.shape[-2], x.shape[-1] // 2
        if is_size(offset):
            offset = offset if isinstance(offset, Size) else int(offset)
            attrs = {"length": length, "half": half, "theta": theta, "offset": offset}
            cosines = self._node("rope_table", (), TensorType((length, 1, half)), sines=False, **attrs)
            sines = self._node("rope_table", (), TensorType((length, 2, half)), sines=True, **attrs)
        else:
            positions = self.cast(self._iota(length, 1, 1) + self._position(offset), "float32")
            angles = positions * frequencies(half, theta)
            cosines, sines = self.cos(angles), self.sin(angles) * [[-1.0], [1.0]]
        # Heads that were just split off lie side by side. Turned in that order, they share a row of angles.
        side_by_side = x._op == "transpose" and x._attrs["axes"] == _HEADS_FIRST
        if side_by_side:
            x, cosines, sines = self.transpose(x, _HEADS_FIRST), cosines[:, None], sines[:, None]
        halves = self._reshape(x, (*x.shape[:-1], 2, half))
        turned = self._reshape(halves * cosines + halves[..., ::-1, :] * sines, x.shape)
        return self.transpose(turned, _HEADS_FIRST) if side_by_side else turned

    @operator
    def kv_cache(self: "Graph", name: str, x: Operand, position: Operand, capacity: int) -> Tensor:
        """Writes the keys or values `x` into a cache from row `position` on, and gives the whole cache.

        The cache is a new parameter `name` of [batch, heads, capacity, dim]. It starts as zeros, is not
        trained, and keeps what each step or run wrote. Attend with `causal=True, offset=position`.
        """
        x, capacity = self._float(x), as_int(capacity, "capacity", 1)
        fits = len(x.shape) == 4 and not names_in(with_size(x.shape, 2))
        need(fits, "[batch, heads, seq, dim] in which only seq may be a named size", x)
        length = x.shape[2]
        need(isinstance(length, Size) or length <= capacity, f"at most capacity={capacity} rows", x)
        position = self._ids(self._position(position), "position", 0, capacity - length + 1)
        rows = self._iota(capacity) - position
        written = self._reshape(self._emit("and", rows > -1, rows < length), (capacity, 1))
        new = self._emit("take", x, rows, axis=2)
        cache = self.parameter(name, new.shape, init=0.0, trainable=False)
        filled = self.where(written, new, self._read_state(cache))
        return self._write_state(filled, cache, filled)
