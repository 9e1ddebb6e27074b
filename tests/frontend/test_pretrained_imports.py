"""load_pretrained on the models that only transformers has."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.pretrained.weights import Stored

from support.operators import assert_close, evaluate
from support.pretrained import VOCABULARY, saved_by_transformers

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(3, 11))


def logits_of(g, training):
    return evaluate(g, [g.outputs["logits"]], {"input_ids": IDS}, training=training)[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_rope_that_we_lack_is_imported_with_no_code_but_that_of_transformers(tmp_path):
    twin = saved_by_transformers(tmp_path, "qwen2")
    edit_config(tmp_path, attn_implementation="flash_attention_2")
    g = gk.load_pretrained(tmp_path)
    assert (list(g.inputs), list(g.outputs)) == (["input_ids"], ["logits"])
    assert set(g.parameters) == set(dict(twin.named_parameters()))
    assert_close(logits_of(g, False), twin(torch.tensor(IDS)).logits.detach(), 2e-5, "logits")


@pytest.mark.parametrize(("kind", "difference"), [("starcoder2", 0.0), ("mixtral", 1.0)])
def test_values_are_those_of_transformers_and_stay_in_the_files_if_they_can(kind, difference, tmp_path):
    """Experts are joined as they are loaded. A head that is stored too is tied only if it is equal."""
    saved_by_transformers(tmp_path, kind, num_hidden_layers=1, intermediate_size=8, num_local_experts=2)
    weights = load_file(path := tmp_path / "model.safetensors")
    table = next(x for name, x in weights.items() if "embed" in name)
    save_file(weights | {"lm_head.weight": table + difference}, path, {"format": "pt"})
    g = gk.load_pretrained(tmp_path, 1, 3, weights="int8")
    twin = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    assert set(g.parameters) == set(twin) and not parameter_info.trainable(g)
    for name, x in twin.items():
        np.testing.assert_array_equal(parameter_info.initial_value(g, name, 0), x.detach())
    matrices = [name for name, x in twin.items() if x.ndim == 2 and "self_attn" in name]
    assert matrices and all(isinstance(parameter_info.declared_initial(g, name), Stored) for name in matrices)
    assert set(parameter_info.storages(g).values()) == {"int8"}


@pytest.mark.parametrize("dropout", [True, False])
def test_dropout_acts_unless_it_is_switched_off(dropout, tmp_path, caplog):
    twin = saved_by_transformers(tmp_path, "opt")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    (tmp_path / "own.py").write_text("raise SystemExit")
    g = gk.load_pretrained(tmp_path, *IDS.shape, dropout=dropout)
    assert "comes with code, which is not run" in caplog.text
    assert_close(logits_of(g, False), twin(torch.tensor(IDS)).logits.detach(), 2e-5, "logits")
    assert np.array_equal(logits_of(g, True), logits_of(g, False)) != dropout


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}, "never run"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights is"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"hidden_size": "24"}, "hidden_size"),
        ({"ffn_dim": 21}, "transformers cannot load"),
    ],
)
def test_a_configuration_is_refused_by_name(changes, words, tmp_path):
    saved_by_transformers(tmp_path, "opt")
    edit_config(tmp_path, **changes)
    with pytest.raises(gk.DataError, match=words):
        gk.load_pretrained(tmp_path)


def test_missing_or_pickled_weights_and_a_missing_package_are_named(tmp_path, monkeypatch):
    saved_by_transformers(tmp_path, "opt")
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x for name, x in weights.items() if "fc1.bias" not in name}, path, {"format": "pt"})
    with pytest.raises(gk.DataError, match=r"missing: .*fc1\.bias"):
        gk.load_pretrained(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(gk.DataError, match="never read"):
        gk.load_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gk.DataError, match=r"model_type is 'opt'.*pip install torch transformers"):
        gk.load_pretrained(tmp_path)


def test_a_model_that_loops_over_the_text_asks_for_a_fixed_length(tmp_path):
    config = transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=4, num_hidden_layers=1, state_size=2)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(gk.GraphError, match=r"cannot take seq='seq'.*give load_pretrained an int as seq"):
        gk.load_pretrained(tmp_path)
    assert gk.load_pretrained(tmp_path, seq=2).outputs["logits"].shape[1:] == (2, VOCABULARY)
