import collections
import dataclasses
import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gradkiln as gk
from gradkiln.deploy.exchange import pattern_matching
from gradkiln.deploy.exchange.peft_config import PeftConfig
from gradkiln.frontend.analysis import graph_digest, parameter_info

from support.mutations import of_values, refusals
from support.operators import assert_close, evaluate
from support.pretrained import GPT2, LLAMA, VOCABULARY, moved_at_random, random_weights, saved

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(2, 7))
UNTIED = LLAMA | {"tie_word_embeddings": False, "attention_bias": True}


def base_in(tmp_path, config):
    """A GPT-2 has the short names of the published file."""
    weights = {name.removeprefix("transformer."): x for name, x in random_weights(config).items()}
    return saved(tmp_path / "base", config, weights)


def twin_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits_of(model):
    if isinstance(model, gk.Graph):
        return evaluate(model, [model.outputs["logits"]], {"input_ids": IDS}, training=False)[0]
    return model.eval()(torch.tensor(IDS)).logits.detach()


def trained_by_peft(model, folder, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("config", "calls"),
    [
        (LLAMA, [(["q_proj", "down_proj"], 3, 5, {"dropout": 0.1, "train": "input_layernorm"})]),
        (LLAMA, [("*.0.*_proj", 2, 2.5, {}), (["embed_tokens", "1.mlp.up_proj"], 3, 7, {})]),
        (LLAMA, [("v_proj", 2, 4, {"train": "embed_tokens"})]),
        (UNTIED, [(["embed_tokens", "lm_head", "o_proj"], 2, 4, {"train": "*.bias"})]),
        (GPT2, [(["c_attn", "attn.c_proj"], 2, 4, {"train": "ln_f"})]),
    ],
)
def test_peft_loads_ours_and_so_do_we(config, calls, tmp_path):
    base = base_in(tmp_path, config)
    g, again = gk.load_pretrained(base), gk.load_pretrained(base)
    names = [name for *given, options in calls for name in gk.nn.lora(g, *given, **options)]
    gk.save_adapter(moved_at_random(g), tmp_path / "adapter")
    assert abs(logits_of(g) - logits_of(again)).max() > 0.1
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(logits_of(g), logits_of(theirs), 2e-5, "peft's logits")
    assert set(gk.load_adapter(again, tmp_path / "adapter")) == set(names)
    assert set(parameter_info.trainable(again)) == set(parameter_info.trainable(g))
    assert_close(logits_of(again), logits_of(g), 1e-6, "logits")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        (
            LLAMA,
            {"layers_to_transform": [1], "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 9}},
        ),
        (LLAMA, {"target_modules": r"(?!.*gate).*\.mlp\..*_proj", "exclude_modules": ["0.mlp.up_proj"]}),
        (LLAMA, {"target_modules": ["embed_tokens", "k_proj"], "ensure_weight_tying": True}),
        (LLAMA, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (UNTIED, {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "bias": "all"}),
        (
            UNTIED,
            {"modules_to_save": ["lm_head", "norm"], "bias": "lora_only", "init_lora_weights": "gaussian"},
        ),
        (GPT2, {"target_modules": ["c_attn", "c_proj"]}),
        (GPT2, {"target_modules": ["c_fc"], "bias": "all", "modules_to_save": ["ln_f"]}),
    ],
)
def test_we_load_pefts(config, options, tmp_path):
    base = base_in(tmp_path, config)
    theirs, g = trained_by_peft(twin_of(base), tmp_path / "adapter", **options), gk.load_pretrained(base)
    gk.load_adapter(g, tmp_path / "adapter")
    assert_close(logits_of(g), logits_of(theirs), 2e-5, "logits")
    ours = sum(np.prod(g.parameters[name].shape) for name in parameter_info.trainable(g))
    used = [x for name, x in theirs.named_parameters() if x.requires_grad and "original_module" not in name]
    assert ours == sum({x.data_ptr(): x.numel() for x in used}.values())


def test_a_classifier_with_a_convolution_and_a_new_head_goes_both_ways(tmp_path):
    def classifier():
        torch.manual_seed(0)
        nn = torch.nn
        layers = {
            "conv": nn.Conv2d(2, 3, 2),
            "norm": nn.BatchNorm2d(3),
            "frozen": nn.BatchNorm2d(3),
            "flat": nn.Flatten(),
            "body": nn.Linear(12, 12),
            "head": nn.Linear(12, 2),
        }
        return nn.Sequential(collections.OrderedDict(layers))

    def outputs(g):
        return evaluate(g, g.outputs, {"input": x.numpy()}, training=False)[0]

    x = torch.randn(4, 2, 3, 3)
    g, again = (gk.from_torch(classifier(), x) for _ in range(2))
    gk.nn.lora(g, ["conv", "body"], 2, 4, train=["head", "norm"])
    parameter_info.start_from(g, "frozen.running_mean", np.arange(3))
    gk.save_adapter(moved_at_random(g), tmp_path)
    theirs = peft.PeftModel.from_pretrained(classifier(), tmp_path).eval()
    assert_close(outputs(g), theirs(x).detach(), 2e-5, "ours in peft")
    theirs = trained_by_peft(
        classifier(), tmp_path, target_modules=["conv"], modules_to_save=["head"], lora_dropout=0.1
    )
    with pytest.raises(gk.DataError, match="does not fit the graph: dropout needs"):
        gk.load_adapter(again, tmp_path)
    gk.load_adapter(again, tmp_path, dropout=False)
    assert_close(outputs(again), theirs.eval()(x).detach(), 2e-5, "peft's in ours")


@pytest.fixture
def adapter(tmp_path):
    trained_by_peft(twin_of(base_in(tmp_path, LLAMA)), tmp_path / "adapter")
    return tmp_path / "adapter"


def refused(base, adapter, words, **options):
    g = gk.load_pretrained(base)
    before = graph_digest.fingerprint(g), parameter_info.trainable(g)
    with pytest.raises(gk.DataError, match=words):
        gk.load_adapter(g, adapter, **options)
    assert (graph_digest.fingerprint(g), parameter_info.trainable(g)) == before


def test_options_that_we_lack_are_refused_by_name(adapter, tmp_path):
    good = json.loads((adapter / "adapter_config.json").read_text())
    lacking = {"peft_type": "IA3", "use_dora": True, "lora_bias": True, "init_lora_weights": "pissa"}
    lacking |= {"layer_replication": [[0, 1]], "trainable_token_indices": [0], "a_later_option": {"on": 1}}
    for key, value in lacking.items():
        (adapter / "adapter_config.json").write_text(json.dumps(good | {key: value}))
        refused(tmp_path / "base", adapter, f": {key} is ")
    assert refusals(
        lambda options: PeftConfig(options, "it", ["q_proj"]).settings("q_proj"),
        (x for x in of_values(good) if isinstance(x, dict)),
    )
    assert {x.name for x in dataclasses.fields(peft.LoraConfig)} - set(good) <= {"runtime_config"}


def test_a_pattern_that_backtracks_without_end_is_refused_by_name(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(pattern_matching, "MOST_SECONDS", 0.3)
    good, endless = json.loads((adapter / "adapter_config.json").read_text()), "((.*)*)*!"
    for option in ({"target_modules": endless}, {"rank_pattern": {endless: 2}}):
        (adapter / "adapter_config.json").write_text(json.dumps(good | option))
        refused(tmp_path / "base", adapter, r"the pattern .*\*\)\*!.* backtracks")


def test_a_slow_start_does_not_count_against_a_pattern(monkeypatch):
    monkeypatch.setattr(pattern_matching, "MOST_SECONDS", 0.3)
    monkeypatch.setattr(pattern_matching, "_TIMES_BY_THE_CLOCK", 1000)
    monkeypatch.setattr(
        pattern_matching, "_PROGRAM", f"import time; time.sleep(0.5){pattern_matching._PROGRAM}"
    )
    assert pattern_matching.full_matches([".*_proj"], ["q_proj", "norm"], "it") == {".*_proj": {"q_proj"}}


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", None)])
def test_a_program_with_no_interpreter_is_not_started_again(name, value, monkeypatch):
    monkeypatch.setattr(sys, name, value, raising=False)
    assert pattern_matching.full_matches([], ["q_proj"], "it") == {}
    with pytest.raises(gk.DataError, match="this program has none"):
        pattern_matching.full_matches([".*"], ["q_proj"], "it")


def test_an_adapter_for_another_base_is_refused_by_name(adapter, tmp_path):
    other = saved(tmp_path / "other", LLAMA)
    refused(other, adapter, "is for '.*base', but the graph is '.*other'.*check_base=False")
    assert gk.load_adapter(gk.load_pretrained(other), adapter, check_base=False)
    for changes, words in (
        ({"num_hidden_layers": 1}, r"no layer for .*layers\.1"),
        ({"num_hidden_layers": 3}, r"no factors for its targets .*layers\.2"),
        ({"num_key_value_heads": 4}, r"v_proj.lora_B.weight' is float32 \[12, 3\], not floats of \[24, 3\]"),
    ):
        refused(saved(other, LLAMA | changes), adapter, words, check_base=False)


def test_damaged_files_and_tied_layers_that_part_are_refused(adapter, tmp_path):
    base, path = tmp_path / "base", adapter / "adapter_model.safetensors"
    tensors = load_file(path)
    last = max(tensors)
    save_file(tensors | {last: tensors[last] * np.nan}, path)
    refused(base, adapter, "is not finite")
    save_file({name: x for name, x in tensors.items() if name != last}, path)
    refused(base, adapter, "it lacks .*lora_B")
    path.write_bytes(path.read_bytes()[:-3])
    refused(base, adapter, "is damaged")
    path.rename(adapter / "adapter_model.bin")
    refused(base, adapter, "never read")
    refused(base, base, "has no adapter_config.json")
    for options in ({"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head", "embed_tokens"]}):
        trained_by_peft(twin_of(base), adapter, **options)
        refused(base, adapter, "are one parameter")
