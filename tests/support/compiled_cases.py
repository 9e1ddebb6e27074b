"""Scripts that must do the same with and without the back end of `torch.compile`.

Each takes a function that compiles, or else gives back what it is given, and returns all that it has seen.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkiln.train.pytorch.backend import backend

compiled = functools.partial(torch.compile, backend=backend)
CASES = {}


def case(script=None, *, tolerance=2e-5):
    if script is None:
        return functools.partial(case, tolerance=tolerance)
    CASES[script.__name__] = script, tolerance
    return script


def check(script, tolerance=2e-5):
    seen = []
    for compile in (lambda function, **_: function, compiled):
        torch.compiler.reset()
        torch.manual_seed(0)
        seen.append(script(compile))
    wanted, got = (torch.utils._pytree.tree_leaves(each) for each in seen)
    for number, (x, y) in enumerate(zip(got, wanted, strict=True)):
        if not isinstance(y, torch.Tensor):
            assert x == y, number
            continue
        assert x.requires_grad == y.requires_grad, number
        size = float(y.detach().double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        bound = tolerance * max(size, 0.01) * y.is_floating_point()
        torch.testing.assert_close(
            x, y, rtol=0, atol=bound, equal_nan=True, msg=lambda m, n=number: f"{n}: {m}"
        )


def leaf(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()


def gradients(model):
    return [x.grad for x in model.parameters()]


def train(model, loss_of, batches, lr=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.01), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(*batch))
        losses[-1].backward()
        optimizer.step()
    return losses, dict(model.state_dict())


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
def changing_floats(compile):
    def function(x, heat, eps):
        return F.layer_norm(x * (1 - heat), (3,), eps=eps), heat * 2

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


@case
def several_passes_and_absent_gradients(compile):
    def function(x, a, b, c):
        h = (x @ a).exp()
        return h.sum(), (h * b).log(), x.argmax(1), c.round()

    a, b, c, run = leaf(3, 5), torch.zeros(5, requires_grad=True), leaf(2), compile(function)
    first, second, third = (run(torch.randn(4, 3), a, b, c) for _ in range(3))
    grad = functools.partial(torch.autograd.grad, inputs=(a, b, c), allow_unused=True, retain_graph=True)
    return first, grad(third[0]), grad(first[0] * 2 + second[0]), grad(first[0] + first[3].sum())


@case
def gradients_accumulate(compile):
    model = nn.Linear(3, 5)
    run, kept = compile(model), []
    for step in range(4):
        run(torch.randn(4, 3)).square().sum().backward()
        if step % 2:
            kept += gradients(model)
            model.zero_grad()
    return kept


@case
def graph_breaks_and_changed_inputs(compile):
    def function(x, w, count):
        h = x @ w
        part = h[:, 1:]
        torch._dynamo.graph_break()
        part.mul_(part.sigmoid())
        count += 1
        row = x[0]
        torch._dynamo.graph_break()
        return (h * count).sum(), row

    x, w, count = torch.randn(4, 3), leaf(3, 5), torch.tensor(2)
    loss, row = compile(function)(x, w, count)
    loss.backward()
    row.zero_()
    return loss, x, w.grad, count


@case
def state_that_the_gradient_reads(compile):
    def function(x, state):
        before = state.clone()
        with torch.no_grad():
            state.mul_(0.5).add_(x.sin().mean(0))
        return (x * before * state.clone()).sum()

    x, state, run = leaf(4, 3), torch.randn(6)[::2], compile(function)
    (run(x, state) + 2 * run(x, state)).backward()
    return x.grad, state


@case
def layouts_and_dtypes(compile):
    def function(turned, gappy, spread, odd, mask, small, ids, empty):
        y = torch.where(mask, turned * gappy, spread) + odd + small + empty.sum()
        return y, y > 0, ids * 2**33, small + 250, odd * 2, empty + 1, y.T.cos()

    a, b, c, d = leaf(5, 3), leaf(3, 11), leaf(5), leaf(6, dtype=torch.bfloat16)
    others = torch.rand(3, 5) > 0.5, torch.arange(5, 10, dtype=torch.uint8), torch.tensor([1, -(2**20)])
    outputs = compile(function)(a.T, b[:, 1::2], c.expand(3, 5), d[1:], *others, torch.empty(0, 2))
    outputs[-1].backward(torch.randn(3, 5).T)
    return outputs, [x.stride() for x in outputs], a.grad, b.grad, c.grad, d.grad


@case
def outputs_share_memory(compile):
    def function(x):
        y = x.sin()
        return y[1:], y[:-1], y.detach()

    x = leaf(5)
    late, early, plain = compile(function)(x)
    late.mul_(3)
    (early * plain[1:].clone()).sum().backward()
    return late, early, plain, x.grad


@case(tolerance=2e-2)
def autocast(compile):
    model = nn.ModuleList([nn.Linear(5, 7), nn.Linear(7, 3)])

    def function(x):
        h = model[0](x)
        torch._dynamo.graph_break()
        with torch.autocast("cpu", enabled=False):
            exact = x @ model[0].weight.T
        return model[1](h.relu()), exact

    x = torch.randn(4, 5)
    with torch.autocast("cpu"):
        y, exact = compile(function)(x)
    (y.float().square().sum() + exact.sum()).backward()
    return y, gradients(model), torch.allclose(exact, x @ model[0].weight.T, atol=1e-6)


@case(tolerance=3e-2)
def language_model_under_autocast(compile):
    model = Language()
    with torch.autocast("cpu"):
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
    return compile(lambda x: (x - x.bfloat16(), x.half().float()))(torch.randn(7))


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


class _Straight(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1, 1) * context.saved_tensors[0]


@case
def own_and_stopped_gradients(compile):
    def function(x, w):
        with torch.no_grad():
            scale = x.exp()
        return _Straight.apply(x * w) * scale * x.detach() * w.data * 3

    x, w = leaf(7), leaf(7)
    y = compile(function)(x, w)
    y.sum().backward()
    return y, x.grad, w.grad


@case
def products_that_share_an_operand(compile):
    x, a, b = torch.randn(32, 32), leaf(32, 32), leaf(32, 32)
    y, z = compile(lambda x, a, b: (x.T @ a, x @ b))(x, a, b)
    (y * z).sum().backward()
    return y, z, a.grad, b.grad


@case
def update_with_no_gradient(compile):
    @torch.no_grad()
    def update(w, g, mean):
        mean.lerp_(g, 0.1)
        w.sub_(mean, alpha=0.5)

    w, mean, run = nn.Parameter(torch.randn(3, 5)), torch.zeros(3, 5), compile(update)
    for _ in range(2):
        run(w, torch.randn(3, 5), mean)
    return w, mean, w._version > 0, torch.is_grad_enabled()


@case
def backward_inside_a_compiled_function(compile):
    model = nn.Linear(3, 2)

    def step(x):
        model(x).square().sum().backward()

    compile(step)(torch.randn(4, 3))
    return gradients(model)


@case
def only_views(compile):
    x = leaf(3, 5)
    y = compile(lambda x: x.T[1:])(x)
    y.square().sum().backward()
    return y, x.grad, y.data_ptr() - x.data_ptr()


@case
def optimizer_step(compile):
    model = nn.Linear(3, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    step = compile(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 3)).square().sum().backward()
        step()
    return dict(model.state_dict())


@case
def hooks_and_branches(compile):
    def function(x):
        y = x.sin()
        y.register_hook(lambda gradient: gradient * 2)
        return torch.cond(x.sum() > 0, lambda y: y.exp(), lambda y: y.cos(), (y,)).sum()

    x, run = leaf(3), compile(function)
    return [torch.autograd.grad(run(x * sign), x) for sign in (1, -1)]


@case
def grad_modes_that_the_graph_sets(compile):
    def switched_on(x):
        constant = x * 2
        with torch.enable_grad():
            return constant, x.sin() * constant

    def left_off(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x.sin()

    x = leaf(3)
    with torch.no_grad():
        seen = [compile(switched_on)(x), torch.is_grad_enabled()]
    with torch.enable_grad():
        seen += [compile(left_off)(x), torch.is_grad_enabled()]
    return seen, torch.autograd.grad(seen[0][1].sum(), x)


@case
def spectral_norm_called_twice(compile):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
    run = compile(model)
    (run(torch.randn(2, 3)).sum() + run(torch.randn(2, 3)).square().sum()).backward()
    return gradients(model), dict(model.state_dict())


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


QUICK = (
    "changing_sizes",
    "batch_norm",
    "several_passes_and_absent_gradients",
    "graph_breaks_and_changed_inputs",
    "state_that_the_gradient_reads",
    "layouts_and_dtypes",
    "outputs_share_memory",
    "autocast",
)
