"""More checks of `gk.compile` against plain PyTorch: `python -m pytest tests/long/own_loop.py`."""

import copy
import dataclasses
import gc
import math
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradkiln as gk
from gradkiln.backends.devices import open_device

from support.own_loop_scripts import SCRIPTS, batch, check_script, mlp, mse, tiny_llama
from support.own_loops import EagerStep, assert_alike, assert_same_script, counted_traces, snapshot
from support.paths import EXAMPLES

F = nn.functional
SCALE = 1.0


@pytest.fixture
def traces(monkeypatch):
    return counted_traces(monkeypatch)


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_stop_and_go_on_either_way(name, device):
    check_script(name, device, [(True, True, 9), (False, True, 5)])


def test_the_example_learns(any_device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["own_loop.py", "--device", any_device])
    __import__("own_loop").main()
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_modes_freezing_and_groups(device, traces):
    def script(make_step):
        model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))
        model.unused, model.forward = nn.Linear(2, 2), lambda x: model[3](model[2](model[1](model[0](x))))
        optimizer = torch.optim.AdamW([*model[3].parameters(), *model.unused.parameters()], 0.02)
        step = make_step(model, optimizer, mse)
        changes = [
            lambda: model[1].eval(),
            lambda: model[3].bias.requires_grad_(False),
            lambda: (model.train(), model[3].bias.requires_grad_()),
            lambda: (model.zero_grad(), optimizer.add_param_group({"params": [model[0].weight], "lr": 0.1})),
            lambda: setattr(model[1], "running_mean", torch.ones(7)),
            lambda: None,
        ]
        for change in changes:
            yield step(*batch()), step.evaluate(*batch()), step(*batch())
            change()
        yield snapshot(model, optimizer), [each.training for each in model.modules()]

    assert_same_script(script, device, 1e-4)
    assert len(traces) == 5


def test_a_hook_on_the_optimizer_keeps_its_state(any_device):
    def script(make_step):
        model, norms = mlp(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        step = make_step(model, optimizer, mse, accumulate=2)
        yield [step(*batch()) for _ in range(3)]
        optimizer.register_step_pre_hook(lambda *_: norms.append(model[0].bias.grad.norm()))
        yield [step(*batch()) for _ in range(3)], norms, snapshot(model, optimizer)

    assert_same_script(script, any_device)


def test_two_steps_share_a_model_and_an_optimizer(device):
    def script(make_step):
        model = mlp()
        scale = torch.ones(1, requires_grad=True)
        weights = [x for x in model.parameters() if x.ndim == 2]
        anchors = tuple(x.detach().clone() for x in weights)
        optimizers = [torch.optim.SGD(weights, 0.1, 0.9), torch.optim.Adam([model[0].bias, scale], 0.02)]

        def held(model, x, y):
            return mse(model, x, y * scale) + sum(
                (w - a).square().sum() for w, a in zip(weights, anchors, strict=True)
            )

        steps = (
            make_step(model, optimizers, held),
            make_step(model, optimizers, lambda m, x, y: mse(m, x * scale, y)),
        )
        for n in range(6):
            yield steps[n % 2](*batch())
        yield snapshot(model, *optimizers), scale.detach()

    assert_same_script(script, device)


def test_a_language_model_generates_and_is_saved(device, tmp_path, traces, caplog):
    tiny_llama().save_pretrained(tmp_path / "base")

    def script(make_step):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").train()
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.05))
        for n in range(24):
            ids = torch.randint(23, (3, 5 + n % 2))
            yield step(input_ids=ids, labels=ids, attention_mask=torch.ones_like(ids))
            if n == 3:
                yield model.generate(ids[:1], max_new_tokens=3, do_sample=False)
        model.save_pretrained(tmp_path / "tuned")
        yield snapshot(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"))

    assert_same_script(script, device, 1e-4)
    assert len(traces) == 2 and "travel" not in caplog.text


def test_values_that_must_be_fixed_are_traced_again(any_device, monkeypatch):
    class Head(nn.Linear):
        gain = 1.0

        def forward(self, x):
            return super().forward(x) * self.gain * SCALE

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        name: str

    def script(make_step):
        model, shifts, table = Head(5, 3), np.zeros(3, "float32"), torch.ones(3, dtype=torch.float64)
        model.powers = [1.0]

        def loss(model, given, log_weight, kind="square"):
            y = model(given.x) + torch.from_numpy(shifts) + table.float() * model.powers[-1]
            return getattr(y, kind)().mean() * math.exp(log_weight)

        step, powers = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss), model.powers
        changes = [
            lambda: setattr(Head, "gain", 2.0),
            lambda: monkeypatch.setitem(globals(), "SCALE", 0.5),
            lambda: shifts.fill(1),
            lambda: table.data.mul_(2),
            lambda: powers.append(3.0),
            lambda: model.register_forward_hook(lambda module, x, y: y.tanh()),
        ]
        for n, change in enumerate(changes):
            yield step(Batch(batch()[0], f"batch {n}"), 0.0)
            change()
        yield [step(Batch(batch()[0], ""), *each) for each in ((0.0,), (0.5,), (1.0,), (1.0, "abs"))]
        yield snapshot(model)
        Head.gain = globals()["SCALE"] = 1.0

    assert_same_script(script, any_device)


def test_gradient_hooks_and_functions_follow_what_they_read(device, monkeypatch):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * SCALE

    def script(make_step):
        model, mask, gain = mlp(), torch.ones(7, 5), torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), gain], 0.1)
        step = make_step(model, optimizer, lambda m, x, y: F.mse_loss(Scaled.apply(m(x)) * gain, y))
        yield step(*batch())
        handle = model[0].weight.register_hook(lambda gradient: gradient * mask * SCALE)
        gain.register_hook(lambda gradient: -gradient)
        for n in range(4):
            monkeypatch.setitem(globals(), "SCALE", 2.0 + n)
            mask.data[n] = 0
            yield step(*batch())
        handle.remove()
        yield step(*batch()), snapshot(model), gain.detach()
        globals()["SCALE"] = 1.0

    assert_same_script(script, device)


def test_captured_tensors_and_other_networks_may_be_replaced(any_device, traces):
    def script(make_step):
        model, teachers = mlp(), {"now": mlp()}
        settings = transformers.PretrainedConfig(weight=1.0)

        def loss(model, x):
            return F.mse_loss(model(x), teachers["now"](x).detach()) * settings.weight

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        for n in range(5):
            yield step(batch()[0])
            settings.weight, settings.unread = 1 / (n + 2), n
            teachers["now"][0].bias.data.add_(0.5)
            if n == 2:
                teachers["now"] = copy.deepcopy(model)
        yield snapshot(model)

    assert_same_script(script, any_device)
    assert len(traces) == 3


def test_an_optimizer_that_runs_as_itself_makes_no_update_for_a_fault(device):
    model = nn.Embedding(4, 5)
    step = gk.compile(
        model, torch.optim.NAdam(model.parameters()), lambda m, ids: m(ids).sum(), device=device
    )
    step(torch.tensor([1, 2]))
    before = snapshot(model)
    with pytest.raises(gk.InputError, match="out of range"):
        step(torch.tensor([1, 4]))
    assert_alike(snapshot(model), before, 0)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_critic_with_spectral_norm_and_a_gradient_penalty(norm, device, traces):
    def script(make_step):
        generator, critic = nn.Linear(5, 5), nn.Sequential(norm(nn.Linear(5, 7)), nn.Tanh(), nn.Linear(7, 1))

        def critic_loss(critic, real):
            scores = critic(real.requires_grad_())
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            return slope.square().sum(1).mean() - scores.mean()

        steps = (
            make_step(critic, torch.optim.SGD(critic.parameters(), 0.1), critic_loss),
            make_step(
                generator, torch.optim.SGD(generator.parameters(), 0.1), lambda g, z, d: d(g(z)).mean()
            ),
        )
        for _ in range(3):
            yield steps[0](batch()[0]), steps[1](batch()[0], critic), critic(batch()[0]).detach()
        yield snapshot(generator, critic)

    assert_same_script(script, device, 1e-4)
    assert len(traces) == 2


def test_muon_beside_adamw_under_a_loss_that_is_a_method(any_device, traces):
    class Run:
        def __init__(self):
            self.history, self.smoothing, self.criterion = [], 0.1, nn.CrossEntropyLoss(torch.rand(3))

        def loss(self, model, ids, labels):
            result = transformers.modeling_outputs.SequenceClassifierOutput(logits=model(ids).mean(1))
            return self.criterion(
                result.logits, labels
            ) + self.smoothing * result.logits.square().mean(), result

    def script(make_step):
        layer, run = nn.TransformerEncoderLayer(6, 2, 9, 0.0, "gelu", batch_first=True, bias=False), Run()
        model = nn.Sequential(nn.Embedding(9, 6), layer, nn.Linear(6, 3))
        matrices, others = ([x for x in model.parameters() if x.ndim == n] for n in (2, 1))
        optimizers = [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(others, 0.01)]
        step = make_step(model, optimizers, run.loss, clip=1.0)
        for _ in range(4):
            loss, result = step(torch.randint(9, (5, 4)), torch.randint(3, (5,)))
            run.history.append(loss.item())
            run.criterion.weight.mul_(torch.rand(3) + 0.5)
            yield loss, result.logits, result["logits"]
        yield snapshot(model, *optimizers)

    # Muon rounds to bfloat16.
    assert_same_script(script, any_device, 5e-3)
    assert len(traces) == 1


def test_weights_of_bfloat16_train(device):
    def in_float32(model, x, y):
        """A build's precision decides how operators round, and not the weights' dtype."""
        weights = {name: each.float() for name, each in model.named_parameters()}
        return F.mse_loss(torch.func.functional_call(model, weights, x.float()), y.float()).bfloat16()

    def script(make_step):
        model = mlp().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.5)
        step = make_step(model, optimizer, in_float32 if make_step is EagerStep else mse)
        yield [step(*(x.bfloat16() for x in batch())) for _ in range(4)], snapshot(model, optimizer)

    assert_same_script(script, device, 3e-2)


def test_state_of_other_types_and_layouts(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 5).t())
            self.frozen = nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)
            self.register_buffer("calls", torch.tensor(0))
            self.register_buffer("order", torch.tensor([2, 0, 1]), persistent=False)
            self.register_buffer("mask", torch.tensor([True, False, True]))

        def forward(self, x):
            self.calls += 1
            return (x @ self.weight)[:, self.order] * self.mask / self.calls + self.frozen

    def script(make_step):
        model = Counting()
        optimizer = torch.optim.RMSprop([model.weight], 0.01)
        step = make_step(model, optimizer, lambda m, x, y, keep: (mse(m, x / 255, y * keep), ~keep, x, None))
        for _ in range(4):
            yield step(torch.randint(255, (6, 5), dtype=torch.uint8), batch()[1], torch.rand(6, 1) < 0.7)
            model.order.data.copy_(model.order.roll(1))
            model.mask.data.logical_not_()
            model.frozen.data.mul_(2)
        yield snapshot(model, optimizer)

    assert_same_script(script, device)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precisions_see_writes(precision, device):
    def script(make_step):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        step = make_step(model, optimizer, mse)
        for _ in range(4):
            yield step(*batch())
            model[2].weight.data.mul_(-1.5)
        yield snapshot(model)

    assert_same_script(script, device, 3e-2, precision=precision)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
def test_an_update_that_fp16_skips_is_not_counted(kind, any_device):
    model = mlp()
    optimizer = kind(model.parameters())
    step = gk.compile(model, optimizer, mse, device=any_device, precision="fp16")
    for size in (1, 1e6, 1):
        x, y = batch()
        step(x, y * size)
    assert [state["step"] for state in optimizer.state.values()] == [2] * 4
    assert all(x.isfinite().all() for x in model.parameters())


def test_pytorchs_generator_decides_dropout(device):
    model, (x, y) = nn.Sequential(nn.Linear(5, 3), nn.Dropout(0.5)), batch(40)
    step = gk.compile(model, torch.optim.SGD(model.parameters(), 0), mse, device=device)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append([step(x, y).item(), step(x, y).item()])
    assert losses[0] == losses[2] and len({*losses[0], *losses[1]}) == 4
    with torch.inference_mode():
        assert_alike(step.evaluate(x, y), mse(model[0], x, y))
    assert_alike(step.evaluate(x, y), mse(model[0], x, y))


def test_autograd_hears_of_the_update(device):
    model, (x, y) = mlp(), batch()
    step, earlier = (
        gk.compile(model, torch.optim.SGD(model.parameters(), 0.1), mse, device=device),
        mse(model, x, y),
    )
    step(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_what_cannot_be_kept_is_refused(any_device):
    model, (x, y), outside = mlp(), batch(), torch.zeros(())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    computed, before = model(x), snapshot(model)
    losses = {
        "changes its argument 'x' in place": lambda m, x, y: mse(m, x.mul_(2), y),
        "changes a tensor that is no buffer": lambda m, x, y: mse(m, x, y) + outside.add_(1),
        "computed outside the step": lambda m, x, y: mse(m, x, y) + computed.sum(),
        "not a Normal": lambda m, x, y: (mse(m, x, y), torch.distributions.Normal(x, 1)),
        "must be a tensor": lambda m, x, y: {"loss": mse(m, x, y)},
    }
    for words, loss in losses.items():
        with pytest.raises(gk.InputError, match=words):
            gk.compile(model, optimizer, loss, device=any_device)(x, y)
    calls = {"computed outside the step": (x, computed), "NumPy array": (x.numpy(), y)}
    for words, given in calls.items():
        with pytest.raises(gk.InputError, match=words):
            gk.compile(model, optimizer, mse, device=any_device)(*given)
    builds = {
        "belong to neither": lambda: gk.compile(model, torch.optim.SGD(mlp().parameters()), mse)(x, y),
        "computes the loss again": lambda: gk.compile(model, torch.optim.LBFGS(model.parameters())),
        "must be a function": lambda: gk.compile(model, optimizer, nn.MSELoss()),
        "needs a torch.optim.Optimizer": lambda: gk.compile(model, gk.Optimizer.sgd(1)),
        "takes no ema_decay": lambda: gk.compile(model, optimizer, ema_decay=0.9),
        "did you mean 'precision'": lambda: gk.compile(model, optimizer, precison="bf16"),
        "before the first step": lambda: gk.compile(model, optimizer).session,
    }
    for words, build in builds.items():
        with pytest.raises(gk.InputError, match=words):
            build()
    assert_alike(snapshot(model), before, 0)
    assert outside == 0


def test_a_fault_on_a_gpu_comes_to_light_unasked(need):
    model = nn.Embedding(4, 5)
    optimizer = torch.optim.Adam(model.parameters())
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sum(), device=need("vulkan"))
    with pytest.raises(gk.InputError, match="out of range"):
        for n in range(19):
            step(torch.tensor([1, 9 if n == 2 else 2]))
    assert optimizer.state[model.weight]["step"] == 2


def test_a_device_that_works_behind_pytorch_gives_nan_until_its_fault_is_raised(need, monkeypatch):
    model, device = nn.Embedding(4, 5), open_device(need("cpu"))
    optimizer = torch.optim.Adam(model.parameters())
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sum(), device="cpu")
    step(torch.tensor([1, 2]))
    monkeypatch.setattr(device, "spec", dataclasses.replace(device.spec, backend="cuda"))
    assert step(torch.tensor([1, 2])).isfinite()
    before = snapshot(model, optimizer)
    assert step(torch.tensor([1, 4])).isnan() and step(torch.tensor([1, 2])).isnan()
    with pytest.raises(gk.InputError, match="out of range"):
        step.sync()
    assert_alike(snapshot(model, optimizer), before, 0)


def test_cudas_kernels_give_the_same(need_or_emulate):
    check_script("convnet", need_or_emulate("cuda"), [(True, False, 4)])


def test_a_number_that_must_be_fixed_leaves_the_others_free(any_device, traces):
    def script(make_step):
        model = mlp()

        def loss(model, x, weight, fill):
            return (model(x) * torch.full((3,), fill)).square().mean() * weight

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        yield [step(batch()[0], 1 / (n + 1), 1.0 + n % 2) for n in range(8)]

    assert_same_script(script, any_device)
    assert len(traces) == 3


def test_a_step_keeps_nothing_alive(device):
    model = mlp()
    step = gk.compile(model, torch.optim.Adam(model.parameters()), mse, device=device)
    given = batch()
    step(*given)
    assert step.session.plan().dispatches
    alive = [weakref.ref(x) for x in (model[0].weight, step.session, given[0])]
    del given
    gc.collect()
    assert alive[2]() is None
    del model, step
    gc.collect()
    assert [each() for each in alive] == [None] * 3
