import json

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.exchange import save_pretrained
from gradkiln.frontend.analysis import parameter_info

from support.operators import assert_close
from support.pretrained import (
    GPT2,
    LLAMA,
    VOCABULARY,
    moved_at_random,
    saved,
    saved_by_transformers,
    word_tokenizer,
)

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(2, 7))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model", "targets", "weights"),
    [
        (LLAMA, ["embed_tokens", "k_proj"], "nf4"),
        (GPT2, ["c_proj", "wpe"], None),
        ("opt", ["q_proj"], "int8"),
    ],
)
def test_transformers_gives_our_logits(model, targets, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(save_pretrained, "_MERGED_AT_ONCE", 100)
    base, merged = tmp_path / "base", tmp_path / "merged"
    saved_by_transformers(base, model) if isinstance(model, str) else saved(base, model)
    word_tokenizer().save_pretrained(base)
    (base / "generation_config.json").write_text('{"eos_token_id": 7}')
    g = gk.load_pretrained(base, *IDS.shape, weights=weights)
    gk.nn.lora(g, targets, 3, 5, train="*.1.*" if model != "opt" else "fc1")
    gk.save_pretrained(session := moved_at_random(g), merged)
    twin, found = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(found.values())
    (ours,) = session.run({"input_ids": IDS})
    assert_close(ours, twin(torch.tensor(IDS)).logits.detach(), 2e-5, "logits")
    assert twin.generation_config.eos_token_id == 7
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == word_tokenizer().chat_template


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_halves_are_rounded_as_pytorch_rounds(dtype, name, tmp_path, caplog):
    g = gk.load_pretrained(saved(tmp_path / "base", LLAMA | {"dtype": "float32"}))
    gk.nn.Linear(g, "value_head", 2, 1)
    gk.save_pretrained(gk.build_inference_session(g, device="cpu"), tmp_path / "half", dtype=dtype)
    assert "value_head.weight" in caplog.text and "no tokenizer" in caplog.text
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == name
    for key, x in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").named_parameters():
        assert torch.equal(x, torch.tensor(parameter_info.initial_value(g, key, 0)).to(getattr(torch, name)))


def test_a_model_is_saved_over_the_files_that_its_graph_still_reads(tmp_path):
    g, name = gk.load_pretrained(saved(tmp_path, LLAMA)), "model.layers.0.mlp.up_proj.weight"
    gk.nn.lora(g, "up_proj", 2, 4)
    session, before = moved_at_random(g), parameter_info.initial_value(g, name, 0)
    for _ in range(2):
        gk.save_pretrained(session, tmp_path)
    session.step({"input_ids": IDS})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(IDS)).logits.detach()
    assert_close(session.read_output("logits"), theirs, 2e-5, "logits")
    np.testing.assert_array_equal(gk.build_inference_session(g, device="cpu").read_param(name), before)


def test_a_save_that_fails_or_is_refused_loses_nothing(tmp_path):
    base, merged, adapter = saved(tmp_path / "base", LLAMA), tmp_path / "merged", tmp_path / "adapter"
    g = gk.load_pretrained(base)
    with pytest.raises(gk.GraphError, match="has no adapters"):
        gk.save_adapter(gk.build_inference_session(g, device="cpu"), adapter)
    names = gk.nn.lora(g, "down_proj", 2, 4)
    session = moved_at_random(g)
    gk.save_pretrained(session, merged)
    gk.save_adapter(session, adapter)
    before = [files_in(folder) for folder in (base, merged, adapter)]
    (linked := tmp_path / "linked").mkdir()
    (linked / "model.safetensors").symlink_to(base / "model.safetensors")
    with pytest.raises(gk.DataError, match="holds the base model, whose exact weights"):
        gk.save_pretrained(moved_at_random(gk.load_pretrained(base, weights="nf4")), base)
    for save, folder, words in (
        (gk.save_pretrained, linked, "shares its files"),
        (gk.save_pretrained, adapter, "holds adapter_config.json"),
        (gk.save_adapter, base, "holds a model"),
        (gk.save_adapter, base / "config.json", "cannot write"),
    ):
        with pytest.raises(gk.DataError, match=words):
            save(session, folder)
    session.set_parameter(names[-1], np.full(g.parameters[names[-1]].shape, 1e9))
    with pytest.raises(gk.TrainingError, match=r"layers\.1.* is not finite in float16"):
        gk.save_pretrained(session, merged, dtype="fp16")
    assert [files_in(folder) for folder in (base, merged, adapter)] == before
    with pytest.raises(gk.InputError, match="needs a Session"):
        gk.save_pretrained(g, merged)
