"""A draw's model and optimizer in plain PyTorch, in float64."""

import fnmatch
import types

import pytest

from .draws import IGNORED
from .model import ALPHA, DECAY, EPSILON, EXPERTS, HEAD, MUON_STEPS, RATE, STATE, TOP, lamb, muon_takes

torch = pytest.importorskip("torch")
F = torch.nn.functional


def _adapted(weights, rank):
    """Only `gk.nn`'s layers and tables, whose names end in "weight", have their inputs first."""
    merged = dict(weights)
    for name, weight in weights.items():
        if (first := f"{name.removesuffix('.weight')}.lora_A.weight") in weights:
            change = weights[first.replace("lora_A", "lora_B")] @ weights[first] * ALPHA / rank
            merged[name] = weight + (change.T if name.endswith(".weight") else change.reshape(weight.shape))
    return merged


def _recurrent(layer, w, x):
    own = {name: w[f"loop.{name}"] for name, _ in layer.named_parameters()}
    return torch.func.functional_call(layer.double(), own, x)


def _lstm(w, x):
    every, (_, last) = _recurrent(torch.nn.LSTM(x.shape[2], x.shape[2], batch_first=True), w, x)
    return every + last[0][:, None]


def _gru(w, x):
    return _recurrent(torch.nn.GRU(x.shape[2], x.shape[2] // 2, batch_first=True, bidirectional=True), w, x)[
        0
    ]


def _scan(w, x):
    h, rows = torch.zeros_like(x[:, 0]), []
    for row in reversed(x.unbind(1)):
        h = (row @ w["loop.outer.weight"] + w["loop.outer.bias"] + h @ w["loop.inner"].T).tanh()
        rows.insert(0, h * row)
    return torch.stack(rows, 1) + h[:, None]


def _recurrence(w, x):
    h, rows = 0, []
    for row in x.unbind(1):
        write, read = (row @ w["loop.select"].T).tanh()[:, None].chunk(2, -1)
        h = (row[..., None] + w["loop.rates"]).sigmoid() * h + row[..., None] * write
        rows.append((h * read).sum(-1) / STATE)
    return torch.stack(rows, 1)


_LOOPS = {"lstm": _lstm, "gru": _gru, "scan": _scan, "recurrence": _recurrence}


def _attention(w, x):
    q, k, v = ((x @ w[f"attention.{n}_proj.weight"]).unflatten(2, (-1, HEAD)).transpose(1, 2) for n in "qkv")
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2) @ w["attention.o_proj.weight"]


def _experts(w, x, routed):
    """Every expert takes every token, and those that were not chosen count for nothing."""
    chosen = F.one_hot((routed @ w["moe.router.weight"]).topk(TOP).indices, EXPERTS).sum(2).double()
    scores = (x @ w["moe.router.weight"]).softmax(-1)
    gate, up = torch.einsum("bsw,ewh->bseh", x, w["moe.up"]).chunk(2, -1)
    shares = F.normalize(scores * chosen, 1, -1)
    mixed = torch.einsum("bseh,ehw,bse->bsw", F.silu(gate) * up, w["moe.down"], shares)
    return mixed, EXPERTS * (chosen.mean((0, 1)) / TOP * scores.mean((0, 1))).sum()


def forward(draw, weights, batch, routed):
    """The outputs, with `total`, the sum of the losses of `count` labels."""
    w, outputs = _adapted(weights, draw.rank), {}
    x = w["tokens.weight"][torch.tensor(batch["ids"])]
    hidden = F.rms_norm(x, x.shape[2:], w["mlp.norm.weight"], 1e-5) @ w["mlp.up.weight"] + w["mlp.up.bias"]
    x = x + F.silu(hidden) @ w["mlp.down"].T
    if draw.loop:
        x = x + _LOOPS[draw.loop](w, x)
    if draw.attention:
        x = x + _attention(w, x)
    if draw.experts:
        outputs["routed"] = x
        mixed, outputs["imbalance"] = _experts(w, x, torch.tensor(routed).double())
        x = x + mixed
    logits = F.layer_norm(x, x.shape[2:], w["head.norm.weight"], w["head.norm.bias"]) @ w["head.out"].T
    labels = torch.tensor(batch["labels"]).long().flatten()
    total = F.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")
    return outputs | {"logits": logits, "total": total, "count": (labels != IGNORED).sum()}


def _lion(g, weight, gradient, state, numbers):
    direction = (0.9 * state["mean"] + 0.1 * gradient).sign()
    return weight - numbers.lr * (direction + DECAY * weight), {
        "mean": 0.99 * state["mean"] + 0.01 * gradient
    }


class _Rule:
    def __init__(self, rule, weight):
        self._rule, self._weight, self._state = rule, weight, {"mean": torch.zeros_like(weight)}

    def step(self):
        weight, numbers = self._weight, types.SimpleNamespace(lr=RATE)
        new, self._state = self._rule(torch, weight, weight.grad, self._state, numbers)
        weight.copy_(new)


def is_muon(draw, name):
    return draw.optimizer == "muon" and fnmatch.fnmatch(name, muon_takes(draw))


def optimizer_of(draw, name, weight):
    make = torch.optim
    if is_muon(draw, name):
        return make.Muon([weight], RATE, ns_steps=MUON_STEPS)
    return {
        "sgd": lambda: make.SGD([weight], RATE),
        "momentum": lambda: make.SGD([weight], RATE, momentum=0.9, nesterov=True, weight_decay=DECAY),
        "rmsprop": lambda: make.RMSprop([weight], RATE, alpha=0.5, eps=EPSILON, momentum=0.5, centered=True),
        "adagrad": lambda: make.Adagrad([weight], RATE, lr_decay=0.5, eps=EPSILON),
        "lion": lambda: _Rule(_lion, weight),
        "lamb": lambda: _Rule(lamb, weight),
    }.get(draw.optimizer, lambda: make.AdamW([weight], RATE, eps=EPSILON, weight_decay=DECAY))()
