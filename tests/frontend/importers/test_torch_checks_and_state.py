"""Checks on values, branches, buffers that `forward` updates, and random draws."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import cond, distributions, nn
from torch._higher_order_ops.scan import scan

import gradkiln as gk
from gradkiln.frontend.analysis import fault_info
from gradkiln.ir.state import slots

from support.importers import Lambda, assert_trains_alike, evaluated, randomised
from support.operators import run_slots

X = torch.rand(5, 3, generator=torch.Generator().manual_seed(0)) + 0.1


def fault_of(g, x):
    code = int(run_slots(g, {"inputs.0": x})[slots.FAULT])
    return fault_info.fault_message(g, code) if code else None


def raising(x, name="x"):
    if (x < 0).any() or x.isnan().any().item():
        raise ValueError(f"{name} must not be negative, but reaches {x.min()}")
    return x


def asserting(x):
    assert torch.equal(x, x.abs()), "a sign"
    return x


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (raising, "x must not be negative, but reaches ..."),
        (asserting, "a check failed"),
        (lambda x: torch._assert((x > 0).all(), "too low") or x, "too low"),
        (lambda x: torch._assert_async((x > 0).all(), "too low") or x, "too low"),
        (lambda x: torch._check_tensor_all(x > 0, lambda: "too low") or x, "too low"),
        (lambda x: torch._check(x.min().item() > 0, lambda: "too low") or x, "too low"),
        (lambda x: torch._check_value((x < 0).sum().item() * 20 < len(x)) or x, "a check failed"),
        (lambda x: torch._check((x > 0).all().item()) or x, "a check failed"),
        (lambda x: F.gaussian_nll_loss(x * 2, x, x, reduction="none"), "var has negative"),
        (
            lambda x: distributions.Normal(x, x, validate_args=True).log_prob(x * 2),
            "Expected parameter",
        ),
    ],
)
def test_a_check_is_made_on_the_device(check, message):
    module = randomised(Lambda(lambda m, x: m.a(check(x)), a=nn.Linear(3, 2)))
    g = gk.from_torch(module, X, named_sizes={})
    assert_trains_alike(g, module, [X])
    assert fault_of(g, X) is None
    assert message in fault_of(g, X - 0.5)
    assert "test_torch_checks_and_state.py:" in fault_of(g, X - 0.5)


def test_a_failed_check_names_its_own_line():
    def in_a_loop(m, x):
        return scan(lambda total, row: (total + raising(row), total * 2), x[0].clone(), x)

    for forward in (lambda m, x: raising(x) * 2, in_a_loop):
        g = gk.from_torch(Lambda(forward), X, named_sizes={})
        assert fault_of(g, X - 0.5).endswith("if (x < 0).any() or x.isnan().any().item():")


def test_a_check_of_an_item_may_read_a_named_size():
    g = gk.from_torch(Lambda(lambda m, x: torch._check(x.sum().item() < 4 * x.shape[0]) or x * 2), X)
    assert fault_of(g, torch.ones(7, 3)) is None
    assert "a check failed" in fault_of(g, torch.full((2, 3), 1.5))


def test_a_check_whose_error_is_caught_is_a_branch():
    def forward(m, x):
        try:
            return raising(x)
        except (np.linalg.LinAlgError, torch.linalg.LinAlgError, ValueError):
            return -x

    with pytest.raises(gk.GraphError, match="a branch or a size depends"):
        gk.from_torch(Lambda(forward), X, named_sizes={})


def test_cond_works_by_any_name():
    def forward(m, x):
        return cond(x.sum() > 0, torch.sin, torch.cos, (m.a(x),))

    module = randomised(Lambda(forward, a=nn.Linear(3, 2)))
    g = gk.from_torch(module, X, named_sizes={})
    for x, taken in ((X, torch.sin), (-X, torch.cos)):
        np.testing.assert_allclose(evaluated(g, [x])[0], taken(module.a(x)).detach(), atol=1e-6)
    assert cond is torch.cond


def test_imports_leave_pytorch_as_it_was_when_they_fail_or_overlap():
    def state():
        owners = (
            torch._subclasses.FakeTensor,
            type(torch.autograd.Function),
            torch.fx.experimental.sym_node.SymNode,
        )
        return (
            torch.cond,
            torch._check_with,
            torch.backends.mha.get_fastpath_enabled(),
            [dict(vars(x)) for x in owners],
        )

    def imported(forward):
        try:
            return evaluated(gk.from_torch(Lambda(forward), X, named_sizes={}), [X])[0]
        except gk.GraphError:
            return None

    imported(lambda m, x: x + 1)
    before = state()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(imported, [lambda m, x: x * 2, lambda m, x: x[7], lambda m, x: raising(x)]))
    assert state() == before
    np.testing.assert_array_equal(results[0], X * 2)
    assert results[1] is None
    np.testing.assert_array_equal(results[2], X)


def test_a_check_of_labels_spares_the_outputs_that_need_none():
    def forward(m, x, labels):
        policy = distributions.Categorical(logits=m.a(x))
        return -policy.log_prob(labels).mean(), policy.entropy()

    module, labels = randomised(Lambda(forward, a=nn.Linear(3, 4))), torch.tensor([0, 3, 1, 2, 2])
    g = gk.from_torch(module, (X, labels))
    assert_trains_alike(g, module, [X, labels])
    g.set_outputs(g.outputs[1:])
    np.testing.assert_allclose(
        run_slots(g, {"inputs.0": X})[slots.output(0)], module(X, labels)[1].detach(), 1e-5
    )


def skipping(chance):
    def forward(m, x):
        if m.training and torch.rand([]) < chance:
            return x
        return m.a(x)

    return Lambda(forward, a=nn.Linear(3, 3))


def caught(m, x):
    try:
        return raising(x)
    except ValueError:
        return -x


def unless_all(m, x):
    if all(row.sum() > 0 for row in x):
        raise ValueError
    return x


def test_a_branch_that_can_go_only_one_way_is_followed():
    module = skipping(0.0)
    assert_trains_alike(gk.from_torch(module, X, named_sizes={}), module, [X])
    np.testing.assert_array_equal(evaluated(gk.from_torch(skipping(1), X, named_sizes={}), [X], True)[0], X)


@pytest.mark.parametrize("module", [skipping(0.1), Lambda(caught), Lambda(unless_all)])
def test_a_real_branch_is_refused(module, capsys):
    with pytest.raises(
        gk.GraphError, match=r"torch.where or torch.cond.*\n  at .*checks_and_state.py:\d+: if "
    ):
        gk.from_torch(module, X, named_sizes={})
    assert "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize("sign", [1, -1])
def test_the_branch_not_taken_has_no_effect(sign):
    def choosing(choose):
        def forward(m, x):
            def positive(x):
                return (raising(x) * m.w.abs()).sqrt() + m.table((x[:, 0] * 3 + x[:, 0].sign()).long())

            return choose(x.sum() > 0, positive, lambda x: x * m.w, (x,))

        return randomised(Lambda(forward, w=nn.Parameter(torch.ones(3)), table=nn.Embedding(5, 3)))

    g = gk.from_torch(choosing(lambda *args: torch.cond(*args)), X, named_sizes={})
    assert_trains_alike(g, choosing(lambda taken, a, b, x: (a if taken else b)(*x)), [X * sign])
    assert fault_of(g, X * sign) is None
    assert "out of range" in fault_of(g, X * 9)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.codes = nn.Linear(3, 2), nn.Embedding(4, 2).requires_grad_(False)
        self.register_buffer("sizes", torch.ones(4))
        self.register_buffer("sums", torch.zeros(4, 2), persistent=False)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        h = self.encoder(raising(x))
        chosen = (h @ self.codes.weight.T).softmax(-1)
        if self.training:
            self.sizes.data.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
            with torch.no_grad():
                self.sums.lerp_(chosen.T @ h, 0.1)
            self.codes.weight.data = self.sums / self.sizes[:, None]
            self.level = 0.5 * self.level + h.detach().mean()
            self.calls += 1
        return (h * self.sums.sum(0) * self.sizes[0] + self.level).square().mean() * self.calls + chosen[0, 0]


def normed(wrap):
    return lambda: Lambda(lambda m, x: m.a(m.a(x)).square().mean(), a=wrap(nn.Linear(3, 3)))


@pytest.mark.parametrize(
    "make", [Codebook, normed(nn.utils.parametrizations.spectral_norm), normed(nn.utils.spectral_norm)]
)
def test_buffers_are_stepped_and_saved(make, tmp_path):
    torch.manual_seed(0)
    module = make()
    g = gk.from_torch(module, X, named_sizes={})
    session = gk.build_session(g, device="cpu", optimizer=gk.Optimizer.sgd(0.1))
    optimizer, batch = torch.optim.SGD(module.parameters(), 0.1), dict.fromkeys(g.inputs, X.numpy())
    for _ in range(3):
        session.step(batch)
        optimizer.zero_grad()
        module(X).backward()
        optimizer.step()
    session.save_checkpoint(tmp_path / "state")
    again = gk.build_session(g, device="cpu", optimizer=gk.Optimizer.sgd(0.1))
    again.load_checkpoint(tmp_path / "state")
    np.testing.assert_allclose(again.run(batch)[0], module.eval()(X).detach(), rtol=1e-4)
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        np.testing.assert_allclose(again.read_param(name), x.detach(), rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_failed_check_changes_no_state_and_halves_follow_the_state():
    torch.manual_seed(0)
    module = Codebook()
    session = gk.build_session(
        gk.from_torch(module, X), device="cpu", precision="bf16", optimizer=gk.Optimizer.sgd(0.0)
    )
    with pytest.raises(gk.InputError, match="must not be negative"):
        session.step({"x": -X.numpy()})
        session.read_loss()
    assert session.read_param("calls") == 0
    for _ in range(3):
        session.step({"x": X.numpy()})
        np.testing.assert_allclose(session.read_loss(), module(X).item(), rtol=3e-2)


def test_draws_have_their_distributions():
    def forward(m, x):
        one = x.expand(20_000)
        return (
            distributions.Normal(one, 2 * one).sample(),
            distributions.Normal(one, 2 * one).rsample(),
            distributions.Uniform(one, 4 * one).rsample(),
            torch.empty_like(one).uniform_(1, 4),
            distributions.Bernoulli(one / 4).sample(),
            distributions.Exponential(2 * one).rsample(),
            distributions.Categorical(one[:, None] * torch.tensor([0.5, 0, 0.25, 0.25])).sample(),
            torch.randint(2, 6, one.shape) * x,
            torch.empty_like(one).geometric_(0.5),
            torch.empty_like(one).log_normal_(0, 0.25),
            torch.empty_like(one).cauchy_(1, 2).clamp(-1, 3),
        )

    torch.manual_seed(0)
    module, x = Lambda(forward), torch.ones(1)
    for ours, theirs in zip(evaluated(gk.from_torch(module, x, named_sizes={}), [x]), module(x), strict=True):
        spread = theirs.double().std().item()
        assert abs(ours.mean() - theirs.double().mean().item()) < 0.05 * spread
        assert abs(ours.std() - spread) < 0.06 * spread


def test_a_buffer_that_follows_a_python_counter_is_refused():
    def forward(m, x):
        m.calls += 1
        m.total.add_(m.calls)
        return x * 2

    with pytest.raises(gk.GraphError, match="it changes 'calls'"):
        gk.from_torch(Lambda(forward, calls=0, total=nn.Buffer(torch.zeros(()))), X, named_sizes={})
