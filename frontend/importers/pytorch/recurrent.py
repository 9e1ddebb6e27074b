"""PyTorch's recurrent layers, traced as one call for each layer and direction, whatever the length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common.refusals import UnsupportedError, refuse_unless

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PACKED = "a packed sequence is not supported: pad the batch, and pick each row's last output by its length"


def _computed(x: Any, states: list[Any], weights: list[Any], kind: str, reverse: bool) -> list[Any]:
    first = [state[None] for state in states]
    given = x.flip(0) if reverse else x, first if kind == "lstm" else first[0]
    outputs, *last = getattr(torch, kind)(*given, weights, len(weights) > 3, 1, 0.0, False, False, False)
    return [outputs.flip(0) if reverse else outputs, *(state[0] for state in last)]


def _shapes(x: Any, states: list[Any], *_: Any) -> list[Any]:
    return [x.new_empty((x.shape[0], *states[0].shape)), *(x.new_empty(state.shape) for state in states)]


_library = torch.library.Library("gradkiln", "FRAGMENT")
_name = _library.define(
    "recurrent(Tensor x, Tensor[] states, Tensor[] weights, str kind, bool reverse) -> Tensor[]"
)
_library.impl(_name, _computed, "CompositeExplicitAutograd")
torch.library.register_fake(f"gradkiln::{_name}", _shapes, lib=_library)


def _layers(
    kind: str,
    input: Any,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    refuse_unless(isinstance(params, list | tuple) and isinstance(has_biases, bool), _PACKED)
    states, directions = hx if kind == "lstm" else [hx], 1 + bidirectional
    count = len(params) // (num_layers * directions)
    x, last = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        x, outputs = torch.dropout(x, dropout, train) if layer and dropout else x, []
        for n in range(layer * directions, (layer + 1) * directions):
            first, weights = [state[n] for state in states], list(params[n * count : (n + 1) * count])
            output, *ends = torch.ops.gradkiln.recurrent(x, first, weights, kind, bool(n % directions))
            outputs.append(output)
            last.append(ends)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    # `torch.stack` is traced as a join along the batch, whose rows a module could then not tell apart.
    stacked = (torch.cat([state[None] for state in each]) for each in zip(*last, strict=True))
    return x.transpose(0, 1) if batch_first else x, *stacked


def _pack(*_: Any) -> None:
    raise UnsupportedError(_PACKED)


RECURRENT_LAYERS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, kind): functools.partial(_layers, kind) for kind in _KINDS},
    torch._pack_padded_sequence: _pack,
}
