"""A draw's Graph and optimizer. `twin.py` has the same in PyTorch."""

import gradkiln as gk
from gradkiln.frontend.initializers import normal

from .draws import DROPOUT

HEAD, STATE, HIDDEN, EXPERTS, TOP = 8, 4, 16, 4, 2
BALANCE, ALPHA, DECAY, EPSILON, MUON_STEPS = 0.3, 2.0, 0.1, 1e-4, 2
# A batch may have two positions, whose norm has next to no gradient unless this is large.
NORM_EPSILON = 0.2


def _matrix(g, name, n_out, n_in):
    """As PyTorch holds it, where `gk.nn.Linear` has the transpose."""
    return g.parameter(name, [n_out, n_in], normal(n_in**-0.5))


def _lstm(g, x, width, _):
    every, (_, last) = gk.nn.Lstm(g, "loop", width, width)(x)
    return every + last[0][:, None]


def _scan(g, x, width, dropout):
    inner, outer = _matrix(g, "loop.inner", width, width), gk.nn.Linear(g, "loop.outer", width, width)

    def body(h, row):
        h = g.tanh(outer(g.dropout(row, dropout)) + g.matmul_bt(h, inner))
        return h, h * row

    start = g.broadcast_to(0.0, [x.shape[0], width])
    last, every = g.scan(body, start, g.transpose(x, [1, 0, 2]), reverse=True)
    return g.transpose(every, [1, 0, 2]) + last[:, None]


def _recurrence(g, x, width, _):
    # Unbounded, these would make the result a cube of `x`, whose gradient bf16 can move by a tenth.
    write, read = g.split(g.tanh(g.matmul_bt(x, _matrix(g, "loop.select", 2 * STATE, width))), 2, -1)
    decay = g.sigmoid(x[..., None] + g.parameter("loop.rates", [width, STATE], normal(1.0)))
    states = g.linear_recurrence(decay, x[..., None] * write[:, :, None], 1)
    return g.sum(states * read[:, :, None], -1) / STATE


_LOOPS = {
    "lstm": _lstm,
    "gru": lambda g, x, width, _: gk.nn.Gru(g, "loop", width, width // 2, bidirectional=True)(x)[0],
    "scan": _scan,
    "recurrence": _recurrence,
}


def balances(draw):
    """Each batch has a balancing loss of its own, so several do not make one larger batch."""
    return draw.experts and draw.accumulation == draw.rank_count == 1


def graph_of(draw, with_logits=True):
    """The output `routed` is what the experts were chosen by, since rounding may decide between two."""
    g, width, outputs = gk.Graph(), draw.width, {}
    shape = draw.last_shape if draw.sizes == "fixed" else ["batch", "seq"]
    x = gk.nn.Embedding(g, "tokens", draw.vocabulary, width)(g.input("ids", shape, "int32"))
    with g.scope("mlp"):
        hidden = g.silu(
            gk.nn.Linear(g, "mlp.up", width, 2 * width)(gk.nn.RmsNorm(g, "mlp.norm", width, 1e-5)(x))
        )
        outputs["dropped"] = g.dropout(hidden, DROPOUT * bool(draw.dropout))
        x = x + g.matmul_bt(outputs["dropped"], _matrix(g, "mlp.down", width, 2 * width))
    if draw.batch_norm:
        with g.scope("conv"):
            norm = gk.nn.BatchNorm(g, "conv.norm", width, eps=NORM_EPSILON)
            x = x + g.transpose(g.tanh(norm(g.transpose(x, [0, 2, 1]))), [0, 2, 1])
    if draw.loop:
        with g.scope("loop"):
            x = x + _LOOPS[draw.loop](g, x, width, draw.hidden_dropout)
    if draw.attention:
        x = x + gk.nn.Attention(g, "attention", width, width // HEAD, kv_heads=1, causal=True, bias=False)(x)
    if draw.experts:
        outputs["routed"] = x
        mixed, imbalance = gk.nn.MixtureOfExperts(g, "moe", width, HIDDEN, EXPERTS, TOP)(x)
        x = x + mixed
    with g.scope("head"):
        logits = g.matmul_bt(
            gk.nn.LayerNorm(g, "head.norm", width)(x), _matrix(g, "head.out", draw.vocabulary, width)
        )
    loss = g.cross_entropy_loss(logits, g.input("labels", shape, "int32"))
    outputs = {name: x for name, x in outputs.items() if name in draw.outputs}
    outputs |= {"logits": logits} if with_logits else {}
    g.set_outputs({"loss": loss + BALANCE * imbalance if balances(draw) else loss} | outputs)
    matrices = [name for name, each in g.parameters.items() if len(each.shape) > 1]
    adapt_and_store(draw, g, matrices, stored_among(draw, matrices))
    return g


def stored_among(draw, matrices):
    """The output layer stays, so that Muon has a matrix."""
    return draw.some(matrices[: None if draw.lora else -1], "stored") * bool(draw.storage)


def adapt_and_store(draw, g, matrices, stored):
    for name in draw.some(matrices, "adapted") * draw.lora:
        # Dropout is for plain products. A router's would choose experts that no output accounts for.
        is_plain = name.startswith(("mlp.", "attention.", "head."))
        gk.nn.lora(g, [name], draw.rank, ALPHA, dropout=draw.hidden_dropout * is_plain)
    for name in stored:
        g.freeze(name, draw.storage)


def lamb(g, weight, gradient, state, numbers):
    """`g` is a rule's Graph, or PyTorch."""
    mean = 0.5 * state["mean"] + gradient
    return weight - numbers.lr * mean * g.sqrt(g.sum(weight * weight) / (g.sum(mean * mean) + EPSILON)), {
        "mean": mean
    }


def muon_takes(draw):
    return "*.lora_?.weight" if draw.lora else "head.out*"


def optimizer_of(draw):
    make, rate = gk.Optimizer, draw.rate
    adamw = make.adamw(rate, epsilon=EPSILON, weight_decay=DECAY)
    optimizer = {
        "sgd": make.sgd(rate),
        "momentum": make.sgd(rate, momentum=0.9, nesterov=True, weight_decay=DECAY),
        "adamw": adamw,
        "rmsprop": make.rmsprop(rate, alpha=0.5, epsilon=EPSILON, momentum=0.5, centered=True),
        "adagrad": make.adagrad(rate, lr_decay=0.5, epsilon=EPSILON),
        "lion": make.lion(rate, weight_decay=DECAY),
        "muon": adamw.with_group(make.muon(rate, ns_steps=MUON_STEPS), muon_takes(draw)),
        "lamb": make.from_rule(lamb, rate, ["mean"]),
    }[draw.optimizer]
    return optimizer.with_grad_clip(draw.clip).with_accumulation(draw.accumulation)
