"""A draw's model and optimizer in plain PyTorch, in float64."""

import fnmatch
import types

import pytest

from . import module
from .draws import DROPOUT
from .model import (
    ALPHA,
    BALANCE,
    DECAY,
    EPSILON,
    EXPERTS,
    HEAD,
    MUON_STEPS,
    NORM_EPSILON,
    STATE,
    TOP,
    balances,
    lamb,
    muon_takes,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional


def _adapted(draw, weights):
    """Only tables and `gk.nn`'s layers, whose names end in "weight", have their inputs first."""
    merged, turned = dict(weights), ".weight" if draw.source == "graph" else "tokens.weight"
    for name, weight in weights.items():
        if (first := f"{name.removesuffix('.weight')}.lora_A.weight") in weights:
            change = weights[first.replace("lora_A", "lora_B")] @ weights[first] * ALPHA / draw.rank
            merged[name] = weight + (change.T if name.endswith(turned) else change.reshape(weight.shape))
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


def _declared(draw, w, batch, routed, factors, training):
    x = w["tokens.weight"][torch.tensor(batch["ids"])]
    hidden = F.rms_norm(x, x.shape[2:], w["mlp.norm.weight"], 1e-5) @ w["mlp.up.weight"] + w["mlp.up.bias"]
    outputs = {"dropped": F.silu(hidden) * (1 if factors is None else factors)}
    x = x + outputs["dropped"] @ w["mlp.down"].T
    if draw.batch_norm:
        own = (w[f"conv.norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        x = x + F.batch_norm(x.mT, *own, training, eps=NORM_EPSILON).tanh().mT
    if draw.loop:
        x = x + _LOOPS[draw.loop](w, x)
    if draw.attention:
        x = x + _attention(w, x)
    if draw.experts:
        outputs["routed"] = x
        mixed, imbalance = _experts(w, x, routed)
        x = x + mixed
    logits = F.layer_norm(x, x.shape[2:], w["head.norm.weight"], w["head.norm.bias"]) @ w["head.out"].T
    labels = torch.tensor(batch["labels"]).long().flatten()
    loss = F.cross_entropy(logits.flatten(0, 1), labels) + (BALANCE * imbalance if balances(draw) else 0)
    return outputs | {"logits": logits, "loss": loss}


def forward(draw, weights, batch, seen, training=True):
    """The outputs, with the experts and the mask of those `seen`. Running statistics move in place."""
    routed = torch.tensor(seen["routed"]).double() if draw.experts else None
    factors = torch.tensor(seen["dropped"] != 0).double() / (1 - DROPOUT) if "dropped" in seen else None
    run = _declared if draw.source == "graph" else module.eager
    return run(draw, _adapted(draw, weights), batch, routed, factors, training)


def _lion(g, weight, gradient, state, numbers):
    direction = (0.9 * state["mean"] + 0.1 * gradient).sign()
    return weight - numbers.lr * (direction + DECAY * weight), {
        "mean": 0.99 * state["mean"] + 0.01 * gradient
    }


class _Rule(torch.optim.Optimizer):
    def __init__(self, rule, weights, lr):
        super().__init__(weights, {"lr": lr})
        self._rule = rule

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight] or {"mean": torch.zeros_like(weight)}
            new, self.state[weight] = self._rule(
                torch, weight, weight.grad, state, types.SimpleNamespace(**group)
            )
            weight.copy_(new)


def is_muon(draw, name):
    return draw.optimizer == "muon" and fnmatch.fnmatch(name, muon_takes(draw))


def optimizer_of(draw, weights, muon):
    make, rate = torch.optim, draw.rate
    if muon:
        return make.Muon(weights, rate, ns_steps=MUON_STEPS)
    return {
        "sgd": lambda: make.SGD(weights, rate),
        "momentum": lambda: make.SGD(weights, rate, momentum=0.9, nesterov=True, weight_decay=DECAY),
        "rmsprop": lambda: make.RMSprop(weights, rate, alpha=0.5, eps=EPSILON, momentum=0.5, centered=True),
        "adagrad": lambda: make.Adagrad(weights, rate, lr_decay=0.5, eps=EPSILON),
        "lion": lambda: _Rule(_lion, weights, rate),
        "lamb": lambda: _Rule(lamb, weights, rate),
    }.get(draw.optimizer, lambda: make.AdamW(weights, rate, eps=EPSILON, weight_decay=DECAY))()
