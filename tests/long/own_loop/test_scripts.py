"""Whole scripts give the same with and without `gk.compile`."""

import sys

import pytest
import torch
import transformers
from torch import nn

from support.own_loop_scripts import SCRIPTS, batch, check_script, mlp, mse, tiny_llama
from support.own_loops import assert_same_script, snapshot
from support.paths import EXAMPLES


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_stop_and_go_on_either_way(name, device):
    check_script(name, device, [(True, True, 9), (False, True, 5)])


def test_the_example_learns(any_device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["own_loop.py", "--device", any_device])
    __import__("own_loop").main()
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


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


def test_cudas_kernels_give_the_same(need_or_emulate):
    check_script("convnet", need_or_emulate("cuda"), [(True, False, 4)])
