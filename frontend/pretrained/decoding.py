"""The graphs that generate text, made by copying a language model's with a cache in each attention.

They keep the text and the position on the device, as parameters, so that a step needs nothing from the host.
Parameters are float32, which holds ids and positions exactly up to 2^24.
"""

from typing import Any

from ...ir.ops.base import with_size
from ..analysis import size_info
from ..analysis.traversal import source_of
from ..graph import Graph
from ..operators.attention import rope_table
from ..sizes import name_of, resolve
from ..tensor import Tensor
from . import one_token
from .causality import CausalModel
from .sampling import Sampling, choose

MOST_EXACT = 2**24
TOKENS, POSITION = "generation/tokens", "generation/position"


def prompt_graph(model: CausalModel, batch: int, capacity: int, chunk: int) -> Graph:
    """A step puts the next `chunk` tokens in the caches. It computes nothing that only logits need."""
    step = _Step(model, batch, capacity, chunk)
    g, moved = step.g, step.advance()
    for cache, filled in step.caches:
        moved = g._write_state(moved, cache, filled)
    g.set_outputs([moved])
    return g


def token_graph(model: CausalModel, batch: int, capacity: int, sampling: Sampling | None) -> Graph:
    """A step reads one token of each row and writes the next, unless the row's prompt goes on.

    Its inputs are the prompts' `lengths` and those of `choose`. They stay the same from step to step.
    """
    step = _Step(model, batch, capacity, 1)
    g, following = step.g, step.position + 1
    logits = step.logits[:, 0]
    chosen = choose(g, logits, step.position, sampling)
    is_free = g._emit("not", following < g.input("lengths", [batch, 1], "int32"))
    written = g._emit("and", g.equal(g._iota(capacity), following), is_free)
    tokens = g.where(written, g.cast(chosen, "float32"), step.tokens)
    moved = g._write_state(step.advance(), step.tokens, tokens)
    g.set_outputs({"position": moved, "logits": logits})
    return g


class _Step:
    """The model at `length` positions from the stored one on. Any past the capacity have no effect."""

    def __init__(self, model: CausalModel, batch: int, capacity: int, length: int) -> None:
        self._model, self._capacity, self._length = model, capacity, length
        names = map(name_of, model.ids.shape)
        self._sizes = {name: size for name, size in zip(names, (batch, length), strict=True) if name}
        self.g = g = Graph()
        self.tokens = g.parameter(TOKENS, [batch, capacity], 0.0, trainable=False)
        self._stored_position = g.parameter(POSITION, [], 0.0, trainable=False)
        self.position = g.cast(self._stored_position, "int32")
        self._positions = g.minimum(g._iota(length) + self.position, capacity - 1)
        self.caches: list[tuple[Tensor, Tensor]] = []
        self._rope_rows: dict[tuple[Any, ...], Tensor] = {}
        copies: dict[Tensor, Tensor] = {}
        for node in model.nodes:
            g._operator, g._origin, g._scope = node._operator, node._origin, node._scope
            with g._precise_if(node in model.graph._precise):
                copies[node] = self._copy(node, [copies[arg] for arg in model.operands(node)])
            if node in model.graph._must_fit:
                g._must_fit[copies[node]] = model.graph._must_fit[node]
        g._operator, g._scope = "", ()
        self.logits = copies[model.logits]

    def advance(self) -> Tensor:
        moved = self._stored_position + self._length
        return self.g._write_state(moved, self._stored_position, moved)

    def _copy(self, node: Tensor, args: list[Tensor]) -> Tensor:
        g, model = self.g, self._model
        type = size_info.tensor_type(node, self._sizes)
        attrs = {key: resolve(value, self._sizes) for key, value in node._attrs.items()}
        axes = model.axes_of_seq(node)
        match node._op:
            case "input":
                return g.cast(self._rows(self.tokens, 1), "int32")
            case "parameter":
                parameter = g.parameter(attrs["name"], type.shape, trainable=False)
                g._initial[attrs["name"]] = model.graph._initial[attrs["name"]]
                return parameter
            case "by_mode":
                return args[0]
            case "checked" if self._always_passes(node, attrs["high"]):
                return args[0]
            case "iota" if axes:
                return g._reshape(self._positions, type.shape)
            case "rope_table" if axes:
                return self._rope(attrs)
            case "slice" if model.is_position_table(node):
                every = attrs | {"shape": with_size(type.shape, axes[0], self._capacity)}
                return self._rows(g._emit("slice", args[0], **every), axes[0])
            case "attention" if axes:
                return self._attention(args[0], args[1], args[2], attrs)
        return g._node(node._op, tuple(args), type, **attrs)

    def _always_passes(self, check: Tensor, high: int) -> bool:
        """The host checks the prompt, and the model chooses the other tokens from its vocabulary."""
        model = self._model
        return source_of(model.graph, model.operands(check)[0]) is model.ids and high >= model.logits.shape[2]

    def _rows(self, table: Tensor, axis: int) -> Tensor:
        return self.g._emit("take", table, self._positions, axis=axis)

    def _rope(self, attrs: dict[str, Any]) -> Tensor:
        """Rows of the very table that the whole model reads."""
        key = tuple(attrs.items())
        if key not in self._rope_rows:
            table = rope_table(attrs["sines"], self._capacity, attrs["half"], attrs["theta"], attrs["offset"])
            self._rope_rows[key] = self._rows(self.g.constant(table), 0)
        return self._rope_rows[key]

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, attrs: dict[str, Any]) -> Tensor:
        """Values are kept with their positions last, so that one token's sums all run along memory."""
        g, turn = self.g, (0, 1, 3, 2)
        window, scale, softcap = attrs["window"], attrs["scale"], attrs.get("softcap")
        v = g.transpose(v, turn)
        (old_keys, keys), (old_values, values) = self._cached(k, 2), self._cached(v, 3)
        if self._length == 1:
            mixed = one_token.attention(
                g, q, (old_keys, k), (old_values, v), self.position, window, scale, softcap
            )
        else:
            values = g.transpose(values, turn)
            mixed = g.attention(
                q, keys, values, True, window or None, scale=scale, offset=self.position, softcap=softcap
            )
        for cache, filled in self.caches[-2:]:
            mixed = g._write_state(mixed, cache, filled)
        return mixed

    def _cached(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """A new cache, before and after `x` is put in. As `kv_cache`, but later rows become zeros.

        An earlier text's NaN would get past their mask.
        """
        g = self.g
        rows = g._iota(self._capacity) - self.position
        new = g._emit("take", x, rows, axis=axis)
        cache = g.parameter(f"generation/cache.{len(self.caches)}", new.shape, 0.0, trainable=False)
        self.caches.append((cache, g.where((rows[:, None] if axis == 2 else rows) < 0, cache, new)))
        return self.caches[-1]
