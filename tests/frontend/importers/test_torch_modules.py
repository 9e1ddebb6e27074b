"""What a module means beyond its operators: modes, shared memory and hooks."""

import contextlib
import functools
import queue
import random
from unittest import mock

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis import graph_info, parameter_info
from gradkiln.ir.state import slots

from support.operators import assert_close, run_slots

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.nn.utils import prune

from support.importers import Lambda, assert_evaluates_alike, assert_trains_alike, evaluated, randomised


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("outer", [True, False])
def test_parts_in_eval_stay_so(outer):
    module = randomised(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3), nn.BatchNorm1d(3)))
    module.train(outer)[:2].eval()
    module[3].train()
    modes, x = [each.training for each in module.modules()], torch.randn(5, 3) * 4 + 2
    g = gk.from_torch(module, x)
    assert modes == [each.training for each in module.modules()]
    assert_evaluates_alike(g, module, [x])
    written = run_slots(g, {"input": x})
    assert_close(written[slots.output(0)], module(x).detach(), 1e-5, "output")
    assert_close(written[slots.parameter("3.running_var")], module[3].running_var, 1e-5, "variance")
    assert slots.parameter("0.running_var") not in written


def test_a_mode_that_changes_weights_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    with pytest.raises(gk.GraphError, match=r"train\(\) of 0 changes its weights"):
        gk.from_torch(nn.Sequential(Merging(2, 2)), torch.ones(2))


def _stepped(g, x):
    """The first output after one step of SGD at 0.1 on half the sum of its squares."""
    trained, inputs = graph_info.snapshot(g), {"inputs.0": x}
    trained.set_outputs([trained.sum(trained.mul(*g.outputs * 2)) * 0.5])
    written = run_slots(trained, inputs, wrt=parameter_info.trainable(g))
    state = {
        slots.parameter(name): parameter_info.initial_value(g, name, 0) - 0.1 * written[slots.gradient(name)]
        for name in parameter_info.trainable(g)
    }
    return run_slots(g, inputs, state=state)[slots.output(0)]


def test_weights_that_share_memory_are_tied():
    memory, halves, fixed = torch.randn(4, 6), torch.randn(3, 4), torch.randn(5)
    parts = {
        "rows": nn.Parameter(memory[1:3]),
        "first": nn.Parameter(memory.T),
        "same": nn.Parameter(memory.T),
        "transposed": nn.Parameter(memory),
        "reshaped": nn.Parameter(memory.view(2, 3, 4).permute(2, 0, 1)),
        "columns": nn.Parameter(memory[:, 1::2]),
        "frozen": nn.Parameter(memory, requires_grad=False),
        "buffer": nn.Buffer(memory[2]),
        "attribute": memory[:, 0],
        "left": nn.Parameter(halves[:, :2]),
        "right": nn.Parameter(halves[:, 2:]),
        "low": nn.Buffer(fixed[:3]),
        "high": nn.Buffer(fixed[2:]),
    }

    def forward(m, x):
        return torch.cat([(getattr(m, name).flatten().cumsum(0) * x).sin() for name in parts])

    module, x = Lambda(forward, **parts), torch.tensor([0.3])
    g = gk.from_torch(module, x, named_sizes={})
    assert list(g.parameters) == ["first", "left", "right", "low", "high"]
    (module(x).square().sum() * 0.5).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(_stepped(g, x), module(x).detach(), 1e-4, "after a step")


def test_a_weight_that_is_reached_through_a_list_trains():
    def forward(m, x):
        return torch.stack(m.listed) @ m.layer(x)[0], m.listed[0]

    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    module = Lambda(forward, layer=layer, listed=[layer.weight])
    assert_trains_alike(gk.from_torch(module, x), module, [x])


def test_statistics_that_share_memory_are_refused():
    module, x = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), torch.randn(5, 3)
    module[1].running_mean = module[0].running_mean.detach()
    with pytest.raises(gk.GraphError, match=r"'0.running_mean' and '1.running_mean' share memory"):
        gk.from_torch(module, x, named_sizes={})
    module = Lambda(lambda m, x: m.norm(x) + m.kept, norm=module[0], kept=module[0].running_mean.detach())
    with pytest.raises(gk.GraphError, match=r"'kept' and 'norm.running_mean' share memory"):
        gk.from_torch(module, x, named_sizes={})


@pytest.mark.parametrize("cut", [lambda x: (x[:3], x[1:]), lambda x: (x[:, :3], x[:, 1:])])
def test_a_partial_overlap_is_refused(cut):
    a, b = map(nn.Parameter, cut(torch.randn(4, 4)))
    with pytest.raises(gk.GraphError, match=r"shares a part of its memory with 'a' \(at 'b'\)"):
        gk.from_torch(Lambda(lambda m, x: m.a * m.b * x, a=a, b=b), torch.ones(1), named_sizes={})


def _ignore(*_):
    return None


_GLOBAL = torch.nn.modules.module


@pytest.mark.parametrize(
    ("register", "place"),
    [
        (lambda m: m.weight.register_hook, "a hook on '0.weight'"),
        (lambda m: m.bias.register_post_accumulate_grad_hook, "a hook on '0.bias'"),
        (lambda m: m.register_full_backward_hook, "a backward hook on '0'"),
        (lambda m: m.register_backward_hook, "a backward hook on '0'"),
        (lambda m: m.register_full_backward_pre_hook, "a backward hook on '0'"),
        (lambda m: _GLOBAL.register_module_full_backward_hook, "a global backward hook"),
        (lambda m: _GLOBAL.register_module_full_backward_pre_hook, "a global backward hook"),
    ],
)
def test_gradient_hooks_are_refused(register, place):
    module = nn.Sequential(nn.Linear(2, 2))
    with register(module[0])(_ignore), pytest.raises(gk.GraphError, match=f"gradient hooks .* {place}"):
        gk.from_torch(module, torch.ones(2))


@pytest.mark.parametrize(
    ("register", "place"),
    [
        (lambda h: h.register_hook, "_ignore on a tensor"),
        (lambda h: h.grad_fn.register_hook, "MulBackward"),
        (lambda h: h.grad_fn.register_prehook, "MulBackward"),
    ],
)
def test_hooks_from_the_forward_pass_are_refused(register, place):
    def forward(m, x):
        h = m.w * x
        register(h)(_ignore)
        return h + 1

    with pytest.raises(gk.GraphError, match=f"gradient hooks .*{place}"):
        gk.from_torch(Lambda(forward, w=nn.Parameter(torch.ones(2))), torch.ones(2), named_sizes={})


def test_forward_hooks_and_removed_hooks_are_no_obstacle():
    module, x = nn.Sequential(nn.Linear(2, 3)), torch.randn(4, 2)
    module[0].weight.register_hook(_ignore).remove()
    module[0].register_forward_hook(lambda m, given, y: y * y)
    assert_trains_alike(gk.from_torch(module, x, named_sizes={}), module, [x])
    with _GLOBAL.register_module_forward_hook(lambda m, given, y: y * 2 if torch.is_tensor(y) else y):
        np.testing.assert_allclose(evaluated(gk.from_torch(module, x), [x])[0], module(x).detach(), 1e-5)


def _counting(use):
    def forward(m, x):
        m.kept += 1
        return use(m.kept, x)

    return forward


def _summed(m, x):
    m.kept = x if m.kept is None else m.kept + x
    return m.kept * 2


def _centred_once(m, x):
    if m.kept is None:
        m.kept = x.mean()
    return x - m.kept


def _in_a_view(n, x):
    y = x.clone()
    y.chunk(2)[1].mul_(n)
    return y


@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (_counting(lambda n, x: x * n), 0),
        (_counting(lambda n, x: x * 2 if n > 5000 else x + 1), 0),
        (_counting(lambda n, x: x * 2 if n % 100 == 0 else x + 1), 0),
        (_counting(torch.no_grad()(lambda n, x: x * n)), 0),
        (_counting(torch.autocast("cpu", enabled=False)(lambda n, x: x * n)), 0),
        (_counting(lambda n, x: torch.cond(x.sum() > 0, lambda x: x * n, lambda x: x + 1, (x,))), 0),
        (_counting(_in_a_view), 0),
        (_summed, None),
        (_centred_once, None),
    ],
)
def test_python_state_that_matters_is_refused(forward, kept):
    module = Lambda(forward, kept=kept)
    with pytest.raises(gk.GraphError, match="it changes 'kept', and a later call gives other results"):
        gk.from_torch(module, torch.ones(2), named_sizes={})
    assert module.kept == kept


def test_python_state_that_does_not_matter_is_kept():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(3.0) * torch.tensor([2.0])
            m.table[1:].add_(1)
        m.calls, m.last = m.calls + 1, m.drop(m.norm(x)) + m.table.expand_as(x)
        m.last[:, 0] *= 3
        return m.last * m.table.int().add_(1) + m.table.expand(4, 3).contiguous().mul_(2)

    module = Lambda(forward, table=None, calls=0, last=None, norm=nn.BatchNorm1d(3), drop=nn.Dropout())
    x = torch.randn(4, 3)
    assert_evaluates_alike(gk.from_torch(module, x), module, [x])


def test_a_recurrent_layer_beside_a_block_that_casts_a_weight():
    """The layer refreshes its list of weights in a trace, and the cast gives the weight itself."""

    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            y = x @ m.mix.weight.to(x.dtype)
        return m.rnn(y)[0]

    module, x = Lambda(forward, mix=nn.Linear(3, 3, bias=False), rnn=nn.GRU(3, 5)), torch.randn(4, 2, 3)
    assert_trains_alike(gk.from_torch(module, x, named_sizes={}), module, [x])


@pytest.mark.parametrize("draw", [lambda m: random.random(), lambda m: m.rng.random()])
def test_random_numbers_from_python_are_refused(draw):
    module = Lambda(lambda m, x: x * draw(m), rng=np.random.default_rng(0))
    with pytest.raises(gk.GraphError, match="draws from `random` or NumPy"):
        gk.from_torch(module, torch.ones(2), named_sizes={})


@pytest.mark.parametrize(
    "forward", [lambda m, x: x * (2 if x.shape[0] == 1 else 3), lambda m, x: x.squeeze().softmax(0)]
)
def test_a_batch_of_one_is_refused_where_it_takes_another_path(forward):
    module, x = Lambda(forward), torch.randn(4, 3)
    g = gk.from_torch(module, x)
    assert_evaluates_alike(g, module, [x[:2]])
    with pytest.raises(gk.ShapeError, match="needs batch > 1"):
        evaluated(g, [x[:1]])


def test_a_batch_of_one_may_lose_its_axis():
    module, x = Lambda(lambda m, x: x.sum(1, True).squeeze().sigmoid()), torch.randn(4, 3)
    assert_close(evaluated(gk.from_torch(module, x), [x[:1]])[0], module(x)[:1], 1e-6, "output")


AXES = {"inputs.0": {0: "batch", 1: "seq"}}


@pytest.mark.parametrize(
    ("is_special", "needs", "fine"),
    [
        (lambda x: x.shape[1] == 1, "seq > 1", (1, 2)),
        (lambda x: x.shape[0] * x.shape[1] == 1, "batch > 1 or seq > 1", (2, 1)),
    ],
)
def test_any_size_of_one_is_refused_where_it_computes_something_else(is_special, needs, fine):
    module, x = Lambda(lambda m, x: x * (2 if is_special(x) else 3)), torch.randn(4, 3)
    g = gk.from_torch(module, torch.zeros(4, 3), named_sizes=AXES)
    assert_evaluates_alike(g, module, [x[: fine[0], : fine[1]]])
    with pytest.raises(gk.ShapeError, match=f"needs {needs}"):
        evaluated(g, [x[:1, :1]])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x / max(x.shape[0] - 1, 1),
        lambda m, x: x * min(x.shape[0], 2),
        lambda m, x: x * (2 if x.shape[0] - 1 else 3),
        lambda m, x: x * (2 if x.shape == (1, 3) else 3),
        lambda m, x: x * (2 if x.T.is_contiguous() else 3),
        lambda m, x: x * x[:2].shape[0],
        lambda m, x: x * x.squeeze().ndim,
        lambda m, x: x * int(x.shape[0] > 1),
    ],
)
def test_a_batch_of_one_is_right_or_refused(forward):
    module, x = Lambda(forward), torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    g = gk.from_torch(module, x)
    assert_evaluates_alike(g, module, [x])
    with contextlib.suppress(gk.ShapeError):
        assert_evaluates_alike(g, module, [x[:1]])


def test_a_module_that_asks_nothing_of_its_sizes_is_traced_once_in_each_mode():
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)), torch.randn(4, 5, 3)
    with mock.patch("torch.export.export", wraps=torch.export.export) as export:
        g = gk.from_torch(module, x, named_sizes={"input": {0: "batch", 1: "seq"}})
    assert export.call_count == 2
    assert_evaluates_alike(g, module, [x[:1, :1]])


def test_a_short_cut_for_one_token_is_no_other_path():
    def forward(m, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[1] > 1))

    module, x = Lambda(forward), torch.randn(2, 3, 4)
    assert_evaluates_alike(gk.from_torch(module, x, named_sizes=AXES), module, [x[:, :1]])


CALLS, CACHE = 0, {}


def _counts_in_a_global(m, x):
    global CALLS
    CALLS += 1
    return x * 2 if CALLS > 5000 else x + 1


class _Clock:
    ticks = 0

    def of_class(self, m, x):
        _Clock.ticks += 1
        return x * _Clock.ticks

    def __call__(self, m, x):
        self.ticks += 1
        return x * self.ticks


class _Slotted:
    __slots__ = ("ticks",)

    def __init__(self):
        self.ticks = 0

    def __call__(self, m, x):
        self.ticks += 1
        return x * self.ticks


def _counts_in_an_array(m, x, count=np.zeros(1)):  # noqa: B008
    count += 1
    return x * count.item()


def _counts_in_a_library(m, x, counter):
    counter.calls = getattr(counter, "calls", 0) + 1
    return x * counter.calls


def _remembers_in_a_closure():
    seen = []
    return lambda m, x: seen.append(x) or sum(seen)


@pytest.mark.parametrize(
    "forward",
    [
        _counts_in_a_global,
        _Clock().of_class,
        _Clock(),
        _Slotted(),
        _counts_in_an_array,
        _remembers_in_a_closure(),
        _Slotted().__call__,
        functools.partial(_counts_in_an_array, count=np.zeros(1)),
        functools.partial(_counts_in_a_library, counter=torch.optim.Adam([torch.zeros(1)])),
    ],
)
def test_state_beyond_attributes_is_refused(forward):
    with pytest.raises(gk.GraphError, match="a later call gives other results"):
        gk.from_torch(Lambda(forward), torch.ones(2), named_sizes={})
    assert CALLS == _Clock.ticks == 0


def test_taking_an_item_is_refused_and_loses_none():
    items, waiting, made = iter([1.0, 2.0]), queue.Queue(), (float(n) for n in range(1, 3))
    waiting.put(1.0)
    pair, take, bound = (made, None), items.__next__, functools.partial(next, made)
    forwards = [
        lambda m, x: x * next(items),
        lambda m, x: x * sum(pair[0]),
        lambda m, x: x * take(),
        lambda m, x: x * bound(),
        lambda m, x: x * waiting.get(),
    ]
    for forward in forwards:
        with pytest.raises(gk.GraphError, match="it takes an item from"):
            gk.from_torch(Lambda(forward), torch.ones(2), named_sizes={})
    assert [next(items), bound(), waiting.get_nowait()] == [1, 1, 1]


@pytest.mark.parametrize("seed", [torch.manual_seed, lambda _: torch.set_rng_state(torch.get_rng_state())])
def test_seeding_in_forward_is_refused(seed):
    def forward(m, x):
        with torch.random.fork_rng(devices=[]):
            seed(7)
            return x + torch.randn(2)

    with pytest.raises(gk.GraphError, match="it sets the random generator"):
        gk.from_torch(Lambda(forward), torch.ones(2), named_sizes={})


def test_a_pruned_layer_is_no_state():
    module, x = prune.l1_unstructured(nn.Linear(3, 2), "weight", 2), torch.randn(4, 3)
    (found,) = evaluated(gk.from_torch(module, x, named_sizes={}), [x])
    assert_close(found, module(x).detach().numpy(), 1e-5, "result")


def test_a_permutation_is_drawn():
    module, x = Lambda(lambda m, x: x[torch.randperm(37)]), torch.arange(37.0)
    (found,) = evaluated(gk.from_torch(module, x, named_sizes={}), [x])
    assert sorted(found) == x.tolist() != found.tolist()


def test_a_global_cache_is_kept_free_of_traces():
    def forward(m, x):
        if "table" not in CACHE:
            CACHE["table"] = torch.arange(3.0)
        return x + CACHE["table"]

    module, x = Lambda(forward), torch.randn(4, 3)
    g = gk.from_torch(module, x)
    assert not CACHE
    assert_evaluates_alike(g, module, [x])


def test_only_an_updated_buffer_needs_memory_of_its_own():
    module, x, memory = Lambda(lambda m, x: x * m.a.add_(1) + m.b), torch.ones(3), torch.zeros(6)
    module.register_buffer("a", memory[:3])
    module.register_buffer("b", memory[:3])
    with pytest.raises(gk.GraphError, match="'a' and 'b' share memory"):
        gk.from_torch(module, x, named_sizes={})
    module = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    module[0].running_mean, module[1].running_mean = memory[::2], memory[1::2]
    assert "1.running_mean" in gk.from_torch(module, torch.randn(5, 3), named_sizes={}).parameters


def test_the_counts_of_no_unique_values_are_integers():
    def forward(m, x):
        options = {"dim": 1, "return_counts": True}
        return torch.unique(x, **options)[1], x.unique_consecutive(**options)[1]

    g = gk.from_torch(Lambda(forward), torch.zeros(5, 0, 5), named_sizes={})
    assert [(x.shape, x.dtype) for x in g.outputs] == [((0,), "int32")] * 2
