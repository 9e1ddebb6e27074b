"""Whole models, at several sizes and precisions, and with checkpoints."""

import contextlib
import functools
import io
import runpy
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .checking import case, gradients, leaf, train
from support.paths import EXAMPLES


class Language(nn.Module):
    def __init__(self, checkpointed=False, layers=1):
        super().__init__()
        self.tokens, self.checkpointed = nn.Embedding(11, 8), checkpointed
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"norm": nn.LayerNorm(8), "qkv": nn.Linear(8, 24, bias=False)})
            for _ in range(layers)
        )

    @staticmethod
    def layer(block, h):
        q, k, v = block.qkv(block.norm(h)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return h + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).view(h.shape)

    def forward(self, ids, labels):
        h = self.tokens(ids) * 0.5
        for block in self.blocks:
            h = (
                checkpoint(self.layer, block, h, use_reentrant=False)
                if self.checkpointed
                else self.layer(block, h)
            )
        logits = F.linear(h, self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def texts(*lengths):
    batches = [(torch.randint(11, (3, n)), torch.randint(11, (3, n))) for n in lengths]
    for _, labels in batches:
        labels[0, -1] = -100
    return batches


@case
def language_model(compile):
    model = Language()
    run = compile(model)
    return train(model, lambda *batch: run(*batch)[0], texts(5, 5, 5))


@case
def changing_sizes(compile):
    def function(x, w):
        return (x @ w).tanh().sum(0) / x.shape[0] ** 0.5, x.shape[0] * 2

    w, run, seen = leaf(3, 5), compile(function), []
    for rows in (4, 7, 2, 7):
        y, count = run(torch.randn(rows, 3), w)
        seen += [y, count, torch.autograd.grad(y.square().sum(), w)]
    return seen


@case
def ragged_texts(compile):
    model = Language()
    run = compile(model)
    return train(model, lambda *batch: run(*batch)[0], texts(9, 12, 10, 13, 16, 11, 19, 9))


@case
def changing_floats(compile):
    def function(x, heat, eps):
        total = heat
        total += x.sum()
        return F.layer_norm(x * (1 - heat), (3,), eps=eps) + total + x * heat, heat * 2

    x, run, seen = leaf(2, 3), compile(function, dynamic=True), []
    for heat, eps in ((0.999, 1e-5), (0.5, 1e-5), (0.25, 0.5)):
        y, twice = run(x, heat, eps)
        seen += [y, twice, torch.autograd.grad(y[0, 0], x)]
    return seen


@case
def batch_norm(compile):
    norm = nn.BatchNorm2d(3)
    model = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), norm, nn.ReLU(), norm)
    run = compile(model.to(memory_format=torch.channels_last))
    batches = [(torch.randn(3, 2, 5, 7).contiguous(memory_format=torch.channels_last),) for _ in range(3)]
    seen = train(model, lambda x: (run(x) + run(x * 2)).sin().mean(), batches)
    model.eval()
    with torch.inference_mode():
        return seen, run(batches[0][0])


@case(tolerance=2e-2)
def autocast(compile):
    model = nn.ModuleList([nn.Linear(5, 7), nn.Linear(7, 3)])

    def function(x):
        h = model[0](x)
        torch._dynamo.graph_break()
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ model[0].weight.T
            # A cast that finds the type it asks for, but only with autocast off.
            exact = exact.to(x.dtype)
        return model[1](h.relu()), exact

    x = torch.randn(4, 5)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        y, exact = compile(function)(x)
    (y.float().square().sum() + exact.sum()).backward()
    return y, gradients(model), torch.allclose(exact, x @ model[0].weight.T, atol=1e-6)


@case(tolerance=3e-2)
def language_model_under_autocast(compile):
    model = Language()
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        loss, logits = compile(model)(*texts(5)[0])
    loss.backward()
    return loss, logits, gradients(model)


@case(tolerance=3e-2)
def weights_in_halves(compile):
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3)).bfloat16()
    y = compile(model)(torch.randn(3, 5).bfloat16())
    y.float().square().sum().backward()
    return y, gradients(model)


@case
def rounding_that_is_asked_for(compile):
    return compile(lambda x: (x - x.bfloat16(), x.half()[1:, None].float()))(torch.randn(7))


@case
def checkpoints_inside(compile):
    model = Language(checkpointed=True, layers=3)
    run = compile(model)
    return train(model, lambda *batch: run(*batch)[0], texts(5, 5))


@case
def checkpoints_outside(compile):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)), leaf(4, 3)
    run = compile(model)
    checkpoint(run, checkpoint(run, x, use_reentrant=False), use_reentrant=True).square().sum().backward()
    return x.grad, gradients(model)


@case
def checkpoints_save_memory_and_repeat_draws(compile):
    layers, x = [nn.Linear(8, 8) for _ in range(3)], leaf(999, 8)

    def layer(n, h):
        return F.dropout(layers[n](layers[n](layers[n](h).sin()).sin()), 0.5)

    def run(call):
        def function(h):
            for n in range(3):
                h = call(layer, n, h)
            return h.sum()

        sizes = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            loss = compile(function)(x)
        return sum(sizes), torch.autograd.grad(loss, x)

    (whole, wanted), (less, got) = (
        run(lambda f, *a: f(*a)),
        run(functools.partial(checkpoint, use_reentrant=False)),
    )
    torch.testing.assert_close(got, wanted)
    return less < 0.6 * whole


@case
def transformer_layers_in_evaluation(compile):
    layers = [
        nn.TransformerEncoderLayer(8, 2, 6, activation=activation, batch_first=True, norm_first=first).eval()
        for activation, first in (("relu", False), ("gelu", True))
    ]
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(3, 5, 8)
    padding, later = torch.arange(5) > torch.tensor([[4], [2], [3]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        encoded = layers[0](x, src_key_padding_mask=padding), layers[1](x, later), layers[0](x)
        return encoded, attention(x, x, x, padding, attn_mask=later), attention(x, x, x, need_weights=False)

    with torch.no_grad():
        for weights in nn.ModuleList([*layers, attention]).parameters():
            weights += 0.1 * torch.randn_like(weights)
        return compile(function)(x)


@case
def numpy_scalars_and_no_rows(compile):
    model = nn.Linear(3, 2)
    run = compile(lambda x, scale: model(x) * scale)
    seen = [run(torch.randn(rows, 3), np.float64(scale)) for rows, scale in ((2, 0.3), (2, 0.4), (0, 0.4))]
    seen[-1].sum().backward()
    return seen, gradients(model)


@case
def ranks_with_small_buckets(compile):
    model = nn.Sequential(nn.Linear(3, 700), nn.Tanh(), nn.Linear(700, 401), nn.Tanh(), nn.Linear(401, 701))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        run = compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        return train(model, lambda x: run(x).square().mean(), [(torch.randn(n, 3),) for n in (2, 2, 3)])
    finally:
        torch.distributed.destroy_process_group()


@case
def the_example_learns(compile):
    with (
        mock.patch("torch.compile", lambda model, backend: compile(model)),
        mock.patch("sys.argv", ["example", "--steps", "100"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLES / "torch_compile.py"), run_name="__main__")
    assert float(printed.getvalue().split()[-1]) > 0.95
    return []
