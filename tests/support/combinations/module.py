"""A draw's model as a PyTorch module, and its import. In float64, and run eagerly, it is its own twin."""

import pytest

import gradkiln as gk

from .draws import DROPOUT
from .model import (
    ALPHA,
    BALANCE,
    EXPERTS,
    HEAD,
    HIDDEN,
    NORM_EPSILON,
    TOP,
    adapt_and_store,
    balances,
    stored_among,
)

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NAMED = {name: {0: "batch", 1: "seq"} for name in ("ids", "labels")}


class _Linear(nn.Linear):
    """Its weight may be a half, and it may gain an adapter with peft's names."""

    def adapt(self, rank, dropout):
        self.lora_A = nn.Linear(self.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, self.out_features, bias=False)
        self.dropout, self.scale = nn.Dropout(dropout), ALPHA / rank

    def forward(self, x):
        y = F.linear(x, self.weight.to(x.dtype), self.bias)
        return y + self.lora_B(self.lora_A(self.dropout(x))) * self.scale if hasattr(self, "scale") else y


class _Mlp(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(width, 1e-5), nn.Dropout(dropout)
        self.up, self.down = _Linear(width, 2 * width), _Linear(2 * width, width, bias=False)

    def forward(self, x, factors):
        hidden = F.silu(self.up(self.norm(x)))
        dropped = self.dropout(hidden) if factors is None else hidden * factors
        return x + self.down(dropped), dropped


class _Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.window = nn.Conv1d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(width, NORM_EPSILON)

    def forward(self, x):
        return x + self.norm(self.window(x.mT)).tanh().mT


class _Recurrent(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        both_ways = kind == "gru"
        make = nn.GRU if both_ways else nn.LSTM
        self.rnn = make(width, width // (1 + both_ways), batch_first=True, bidirectional=both_ways)

    def forward(self, x):
        every, last = self.rnn(x)
        return x + every + (last[1][0][:, None] if isinstance(last, tuple) else 0)


class _Scan(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.outer = _Linear(width, width, bias=False), _Linear(width, width)

    def trip(self, h, row):
        h = (self.outer(row) + self.inner(h)).tanh().to(row.dtype)
        return h, h * row

    def forward(self, x):
        h, rows = x.new_zeros(x.shape[0], x.shape[2]), []
        if x.dtype != torch.float64:
            h, every = torch._higher_order_ops.scan(self.trip, h, x.transpose(0, 1), reverse=True)
            return x + every.transpose(0, 1) + h[:, None]
        for row in reversed(x.unbind(1)):
            h, y = self.trip(h, row)
            rows.insert(0, y)
        return x + torch.stack(rows, 1) + h[:, None]


class _Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.q, self.kv = _Linear(width, width, bias=False), _Linear(width, 2 * HEAD, bias=False)
        self.out, self.dropout = _Linear(width, width, bias=False), dropout

    def forward(self, x):
        q, k, v = (y.unflatten(2, (-1, HEAD)).transpose(1, 2) for y in (self.q(x), *self.kv(x).chunk(2, -1)))
        rate = self.dropout * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class _Experts(nn.Module):
    """With no `grouped` dtype every expert takes every token, and those not chosen count for nothing."""

    def __init__(self, width, grouped):
        super().__init__()
        self.router, self.grouped = _Linear(width, EXPERTS, bias=False), grouped
        self.up = nn.Parameter(torch.randn(EXPERTS, width, HIDDEN) * width**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, width) * HIDDEN**-0.5)

    def forward(self, x, routed):
        rows = x.flatten(0, 1)
        with torch.autocast("cpu", enabled=False):
            scores = self.router(rows).softmax(-1)
            picked = (scores if routed is None else self.router(routed.flatten(0, 1))).topk(TOP).indices
        chosen = (picked[..., None] == torch.arange(EXPERTS)).sum(1)
        shares = F.normalize(scores * chosen, 1, -1)
        if self.grouped and routed is None:
            order, ends = picked.flatten().argsort(stable=True), chosen.sum(0).cumsum(0).int()
            hidden = torch._grouped_mm(rows[order // TOP].to(self.grouped), self.up.to(self.grouped), ends)
            results = torch._grouped_mm(F.gelu(hidden), self.down.to(self.grouped), ends)
            mixed = (
                results[order.argsort()].unflatten(0, (-1, TOP)) * shares.gather(1, picked)[..., None]
            ).sum(1)
        else:
            hidden = F.gelu(rows @ self.up.to(x.dtype))
            mixed = (hidden @ self.down.to(x.dtype) * shares.T[..., None]).sum(0)
        return x + mixed.view_as(x), EXPERTS * (chosen.to(x.dtype).mean(0) / TOP * scores.mean(0)).sum()


class _Head(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), _Linear(width, vocabulary, bias=False)

    def forward(self, x):
        return self.out(self.norm(x))


class Model(nn.Module):
    """Only the twin is given `routed`, which chooses the experts, and dropout's `factors`."""

    def __init__(self, draw):
        super().__init__()
        width, self.balance = draw.width, BALANCE * balances(draw)
        # Dynamo traces grouped products only in bfloat16.
        grouped = torch.float32 if draw.source != "back_end" else draw.precision == "bf16" and torch.bfloat16
        self.tokens, self.mlp = (
            nn.Embedding(draw.vocabulary, width),
            _Mlp(width, DROPOUT * bool(draw.dropout)),
        )
        self.conv = _Convolution(width) if draw.batch_norm else None
        self.loop = draw.loop and (_Scan(width) if draw.loop == "scan" else _Recurrent(width, draw.loop))
        self.attention = _Attention(width, draw.hidden_dropout) if draw.attention else None
        self.moe = _Experts(width, grouped) if draw.experts else None
        self.head, self.shown = _Head(width, draw.vocabulary), draw.outputs
        self.checkpoints = bool(draw.recompute) and draw.source == "back_end"

    def call(self, layer, *given):
        if self.checkpoints:
            return torch.utils.checkpoint.checkpoint(layer, *given, use_reentrant=False)
        return layer(*given)

    def forward(self, ids, labels, routed=None, factors=None):
        x, dropped = self.call(self.mlp, self.tokens(ids).to(self.head.norm.weight.dtype), factors)
        for layer in (self.conv, self.loop, self.attention):
            x = x if layer is None else self.call(layer, x)
        outputs = {"dropped": dropped, "routed": x}
        if self.moe is not None:
            x, outputs["imbalance"] = self.call(self.moe, x, routed)
        outputs["logits"] = self.head(x)
        outputs["loss"] = F.cross_entropy(outputs["logits"].flatten(0, 1), labels.flatten())
        if self.balance:
            outputs["loss"] = outputs["loss"] + self.balance * outputs["imbalance"]
        return {name: outputs[name] for name in self.shown}


def _matrices(model):
    return [name for name, x in model.named_parameters() if x.ndim > 1 and not name.startswith("conv.")]


def _plain(draw):
    with torch.random.fork_rng():
        torch.manual_seed(draw.seed)
        return Model(draw)


def stored_names(draw):
    """PyTorch's recurrent layers take no weights in halves beside a float32 input."""
    names = [x for x in _matrices(_plain(draw)) if ".rnn." not in x or draw.storage not in HALVES]
    return stored_among(draw, names)


def module_of(draw):
    """With its halves, and with its adapters unless the Graph is to get them."""
    model = _plain(draw)
    for name in stored_names(draw) * (draw.storage in HALVES):
        weight = model.get_parameter(name).requires_grad_(False)
        weight.data = weight.data.to(HALVES[draw.storage])
    if draw.lora and draw.source != "from_torch":
        linears = [name for name, each in model.named_modules() if isinstance(each, _Linear)]
        model.requires_grad_(False)
        with torch.random.fork_rng():
            torch.manual_seed(draw.seed + 1)
            for name in draw.some(linears, "adapted"):
                model.get_submodule(name).adapt(draw.rank, draw.hidden_dropout * (name != "moe.router"))
    return model


def tensors_of(batch):
    return {name: torch.tensor(x).long() for name, x in batch.items()}


def imported(draw, model, with_logits):
    model.shown = sorted({*draw.outputs, *["logits"] * with_logits})
    fixed = draw.sizes == "fixed"
    example = {name: torch.zeros(draw.last_shape if fixed else (2, 7)).long() for name in NAMED}
    g = gk.from_torch(model, example, named_sizes={} if fixed else NAMED)
    g.set_outputs({"loss": g.outputs["loss"]} | dict(g.outputs))
    return g


def graph_of(draw, with_logits=True):
    model = module_of(draw)
    g = imported(draw, model, with_logits)
    adapt_and_store(draw, g, _matrices(model), stored_names(draw) * (draw.storage not in HALVES))
    return g


def initial_values(draw):
    """Before any is rounded to its storage."""
    return _plain(draw).state_dict()


def eager(draw, weights, batch, routed, factors, training):
    model, given = _plain(draw).double().train(training), tensors_of(batch)
    model.shown, model.checkpoints = {"logits", *draw.outputs}, False
    own = {name: x for name, x in weights.items() if ".lora_" not in name}
    return torch.func.functional_call(model, own, (), given | {"routed": routed, "factors": factors})
