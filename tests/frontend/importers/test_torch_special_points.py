"""Imported operators at kinks, ties, zeros, saturation, infinities and repeated indices."""

import itertools
import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.importers.common import indexing
from gradkiln.ir.state import slots

from support.operators import evaluate, run_slots

torch = pytest.importorskip("torch")
nn, F, special = torch.nn, torch.nn.functional, torch.special

from support.importers import Lambda

inf = math.inf


def _pairs(xs, ys):
    return tuple(zip(*itertools.product(xs, ys), strict=True))


def _each(loss, **options):
    return lambda x, y: loss(x, y, reduction="none", **options)


POINTS = ([-inf, -17, -6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 17, inf],)
PAIRS = _pairs([-inf, -1, 0, 0.5, 1, 2], [-1, 0, 0.5, 1, 2, inf])
ROWS = ([[0, 0, 0], [1, 1, 1], [0, 2, 2], [-2, 2, 0], [2, 0, 2], [1e-10, 0, 0]],)
WRITES, REPEATED = ([1, 2, 3, 4], [10, 20, 30, 40]), torch.tensor([1, 1, 3, 1])
LABELS = torch.tensor([[1, -1, 0], [2, 0, -1], [0, 1, 2]] * 2)

SATURATED = {
    "bce of a sigmoid": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(2)), ([17, 1],)),
    "xlogy": (torch.xlogy, ([0, 1, 0], [2, 3, 0])),
    "hardswish": (F.hardswish, ([-3, 3, 0],)),
    "index_copy": (lambda x, y: x.index_copy(0, REPEATED, y), WRITES),
    "many writes": (
        lambda x, y: x.index_put((torch.arange(1100) ** 2 % 7,), y),
        (list(range(7)), list(range(1100))),
    ),
}
CASES = {
    **SATURATED,
    **{
        f.__name__: (f, POINTS)
        for f in (F.hardsigmoid, F.relu6, F.celu, F.softplus, F.logsigmoid, F.softshrink, special.entr)
    },
    **{f.__name__: (f, POINTS) for f in (torch.logit, torch.sinc, torch.sinh, torch.expm1)},
    "bounded logit": (lambda x: x.logit(0.25), POINTS),
    "xlogy of numbers": (lambda x: torch.xlogy(x, 2.0) + torch.xlogy(0.0, x), POINTS),
    "xlogy of pairs": (torch.xlogy, PAIRS),
    "xlog1py": (special.xlog1py, PAIRS),
    "pow": (torch.pow, PAIRS),
    "equal bounds": (lambda x, y: x.clamp(y, y), PAIRS),
    "both bounds": (torch.clamp, tuple(zip(*itertools.product([0, 1, 2], repeat=3), strict=True))),
    "one bound": (lambda x, y: torch.stack([x.clamp(min=y), x.clamp(max=y), x.clamp_min(y)]), PAIRS),
    "numbers as bounds": (
        lambda x: torch.stack([x.clamp(-1, 3), x.clamp(1, 1), x.clamp(3, 0), x.clamp_min(0), x.clamp_max(1)]),
        POINTS,
    ),
    "fmax": (lambda x, y: torch.stack([x.fmax(y), x.fmin(y)]), PAIRS),
    "huber": (_each(F.huber_loss, delta=0.5), PAIRS),
    "smooth l1": (_each(F.smooth_l1_loss, beta=2.0), PAIRS),
    "bce": (
        lambda x, y: F.binary_cross_entropy(x, y.detach(), y.detach() + 1, reduction="none"),
        _pairs([0, 1e-20, 0.3, 1], [0, 0.3, 1]),
    ),
    "ranking": (lambda x: F.margin_ranking_loss(x[:, 0], x[:, 1], torch.ones(6)), ROWS),
    "multi margin": (lambda x: F.multi_margin_loss(x, LABELS[:, 0], 1, 2.0, torch.arange(1.0, 4)), ROWS),
    "multilabel margin": (lambda x: F.multilabel_margin_loss(x, LABELS, reduction="none"), ROWS),
    "norms": (lambda x: x.norm(2, 1) + x.norm(inf, 1) + x.std(1) + x.prod(1) + x.logsumexp(1), ROWS),
    "cosine": (lambda x: F.cosine_similarity(x, x[1:2].detach()), ROWS),
    "distances": (lambda x: torch.cdist(x[:5].repeat(6, 1), x[:5]), ROWS),
    "3d pool": (lambda x: F.max_pool3d(x.view(1, 2, 3, 3), 2, 1), ROWS),
    "dilated pool": (lambda x: F.max_pool2d(x[None], 2, 1, 1, 2), ROWS),
    "one value put": (lambda x, y: x.index_put((REPEATED - 4,), y[0]), WRITES),
    "index_fill": (lambda x, y: x.index_fill(0, REPEATED, y[0]), WRITES),
    "scatter": (lambda x, y: x.view(2, 2).scatter(1, REPEATED.view(2, 2) // 2, y.view(2, 2)), WRITES),
    "unpool": (lambda x, y: F.max_unpool1d(y[None], REPEATED[None], 1), WRITES),
    **{
        f"{mode} {pad}": (lambda x, mode=mode, pad=pad: F.pad(x, pad, mode), ([[1, 2, 3, 4, 5]],))
        for mode in ("constant", "reflect", "replicate", "circular")
        for pad in ((-2, 3), (3, -2))
    },
}


def _imported(cases):
    """A Graph of the loss and each result, PyTorch's results, and its module with the gradients."""

    def forward(m, _):
        return [function(*given) for (function, _), given in zip(cases.values(), m.given, strict=True)]

    given = (nn.ParameterList(torch.tensor(x).float() for x in points) for _, points in cases.values())
    module = Lambda(forward, given=nn.ModuleList(given))
    g, results = gk.from_torch(module, torch.ones(1), named_sizes={}), module(None)
    mixes = [torch.arange(x.numel()).view(x.shape) % 3 + 1.0 for x in results]
    torch.autograd.backward(results, mixes)
    loss = sum(g.sum(x * g.constant(mix.numpy())) for x, mix in zip(g.outputs, mixes, strict=True))
    g.set_outputs([loss, *g.outputs])
    return g, results, module


def _compare(cases, results, module, output, gradient):
    """Everywhere but where PyTorch itself has no number."""
    for number, name in enumerate(cases):
        pairs = [(output(number + 1), results[number].detach())] + [
            (gradient(f"given.{number}.{n}"), x.grad)
            for n, x in enumerate(module.given[number])
            if x.grad is not None
        ]
        for ours, theirs in pairs:
            known = ~theirs.isnan().numpy()
            np.testing.assert_allclose(ours[known], theirs.numpy()[known], 1e-4, 1e-5, err_msg=name)


def test_values_and_gradients_are_pytorchs():
    g, results, module = _imported(CASES)
    with np.errstate(all="ignore"):
        written = run_slots(g, {"inputs.0": [1.0]}, wrt=list(g.parameters))
    readers = lambda n: np.asarray(written[slots.output(n)]), lambda name: written[slots.gradient(name)]
    _compare(CASES, results, module, *readers)


def test_they_stay_so_once_compiled(device):
    g, results, module = _imported(SATURATED)
    session = gk.build_session(g, device=device)
    session.backward({"inputs.0": [1.0]})
    _compare(SATURATED, results, module, session.read_output, session.read_param_grad)


@pytest.mark.parametrize("count", [1, 2, 64, 65, 20_001, "n"])
def test_the_last_of_many_writes_stays(count):
    rng, length = np.random.default_rng(0), 1500 if count == "n" else count
    ids = np.minimum(rng.geometric(0.5, length) - 1, 12)
    updates, expected = rng.normal(size=(length, 2)).astype("float32"), np.full((13, 2), 7, "float32")
    for row, update in zip(ids, updates, strict=True):
        expected[row] = update
    g = gk.Graph()
    given = [g.input("ids", [count], "int32")], g.input("updates", [count, 2])
    result = indexing.scattered(g, g.broadcast_to(7.0, [13, 2]), *given, "none")
    np.testing.assert_array_equal(evaluate(g, [result], {"ids": ids, "updates": updates})[0], expected)
