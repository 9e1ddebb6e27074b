"""Mixtures of experts on every back end, and with the rest of the product. `python -m pytest` runs it."""

import copy
import importlib
import re
import sys

import numpy as np
import pytest

import gradkiln as gk

from support.experts import assert_agrees, assert_agrees_at_any_load, distance, drawn, expected, mixture
from support.paths import EXAMPLES
from support.train import parameters

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_layer_agrees_with_a_loop_over_experts(need_or_emulate, backend, precision):
    assert_agrees_at_any_load(need_or_emulate(backend), precision)


def test_its_options_at_named_sizes_with_recomputation(build, any_device):
    options = {"normalize": False, "activation": "tanh"}
    session = build(mixture(["batch", "seq"], masked=True, **options), any_device, recompute=1)
    for shape in ((1, 1), (2, 7)):
        mask = np.arange(shape[1]) < np.array([[5], [2]])[: shape[0]]
        assert_agrees(session, {"x": drawn(*shape), "mask": mask}, **options)


@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_80", "bf16"), ("sm_90", "fp16"), ("sm_80", "tf32"), ("sm_90", "tf32")]
)
def test_other_cards_and_precisions(emulate, arch, precision):
    session = gk.build_session(mixture([141]), device=emulate(arch), precision=precision)
    assert_agrees(session, {"x": drawn(141)}, 1e-2)


def test_accumulated_batches_update_as_one(build, any_device):
    session = build(mixture(["batch"], 0), any_device, optimizer=gk.Optimizer.sgd(1.0).with_accumulation(2))
    before, x = parameters(session), drawn(12)
    for part in (x[:3], x[3:]):
        session.step({"x": part})
    for name, gradient in expected(before, x, balance=0)[2].items():
        assert distance(before[name] - session.read_param(name), gradient) < 1e-4, name


def test_an_exported_layer_gives_the_same(build, any_device, tmp_path):
    session, x = build(mixture(["batch"]), any_device), drawn(7)
    gk.export(session, tmp_path / "moe.gkm", outputs=["y"], sizes={"batch": 7})
    (y,) = gk.load(tmp_path / "moe.gkm", device=any_device).run({"x": x})
    assert distance(y, expected(parameters(session), x)[1]) < 2e-5


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_compiled_step_follows_eager_pytorch(place, kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 24}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    experts = {
        "num_experts": 5,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "output_router_logits": True,
    }
    config = transformers.AutoConfig.for_model(
        kind, use_cache=False, initializer_range=0.2, **sizes, **heads, **experts
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    twin.set_experts_implementation("eager")
    step = gk.compile(model, torch.optim.SGD(model.parameters(), 0.1), device=place.type)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for length in (11, 11, 7, 9):
        ids = torch.randint(67, (3, length))
        optimizer.zero_grad()
        (loss := twin(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        assert step(input_ids=ids, labels=ids).item() == pytest.approx(loss.item(), rel=1e-5)
    for name, before in start.items():
        ours, theirs = ((each.state_dict()[name] - before).cpu().numpy() for each in (model, twin))
        assert distance(ours, theirs) < 1e-4, name


def test_the_example_learns_a_cycle(any_device, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("abcdef " * 20)
    flags = "--steps 120 --batch 4 --context 8 --layers 1 --heads 1 --experts 3 --lr 0.02 --length 21"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(
        sys, "argv", ["experts", str(tmp_path / "text"), "--device", any_device, *flags.split()]
    )
    importlib.import_module("experts").main()
    printed = capsys.readouterr().out
    assert float(re.findall(r"loss (\S+)", printed)[-1]) < 0.05
    assert "abcdef abcdef " in printed
