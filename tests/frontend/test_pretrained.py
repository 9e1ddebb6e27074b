import hashlib
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import gradkiln as gk
from gradkiln.frontend.analysis import graph_digest, parameter_info
from gradkiln.ir.state import slots

from support.mutations import of_bytes, of_values, refusals
from support.operators import assert_close, evaluate, run_slots
from support.pretrained import GPT2, LLAMA, VOCABULARY, random_weights, saved

IDS = np.random.default_rng(1).integers(VOCABULARY, size=(2, 11))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": LLAMA | {"pad_token_id": int(IDS[0, 2]), "rope_theta": 100, "rms_norm_eps": 0.01},
    "llama3": LLAMA
    | {"head_dim": 16, "tie_word_embeddings": False, "rope_theta": 50.0}
    | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "outer context": LLAMA
    | {"num_hidden_layers": 1, "original_max_position_embeddings": 8}
    | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "biases": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}
    | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "mistral": LLAMA
    | {"model_type": "mistral", "sliding_window": 3}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}},
    "qwen2": LLAMA
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 10, "sliding_window": 2},
    "gpt2": GPT2,
    "gpt2-options": GPT2
    | {"n_inner": 29, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    | {"activation_function": "relu", "tie_word_embeddings": False, "layer_norm_epsilon": 0.01}
    | {"num_attention_heads": 2, "hidden_size": 18, "num_hidden_layers": 2, "max_position_embeddings": 48},
}


def values(g):
    return {name: parameter_info.initial_value(g, name, 0) for name in g.parameters}


def assert_holds(g, weights):
    np.testing.assert_equal(values(g), weights)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_are_those_of_transformers(variant, tmp_path, caplog):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    g = gk.load_pretrained(saved(tmp_path, VARIANTS[variant]), dropout=False)
    assert not caplog.records
    logits = g.outputs["logits"]
    g.set_outputs([g.cross_entropy_loss(logits[:, :-1], g.inputs["input_ids"][:, 1:]), logits])
    got = run_slots(g, {"input_ids": IDS}, wrt=parameter_info.trainable(g))
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = twin(torch.tensor(IDS), labels=torch.tensor(IDS))
    expected.loss.backward()
    assert_close(got[slots.output(1)], expected.logits.detach(), 2e-5, "logits")
    assert set(g.parameters) == set(dict(twin.named_parameters()))
    for name, parameter in twin.named_parameters():
        assert_close(got[slots.gradient(name)], parameter.grad, 2e-5, name)


@pytest.mark.parametrize(
    ("config", "option"),
    [(VARIANTS["mistral"], "attention_dropout"), *((GPT2, f"{x}_pdrop") for x in ("embd", "attn", "resid"))],
)
def test_each_dropout_acts_in_training_alone(config, option, tmp_path):
    def logits(rate, training):
        rates = {f"{x}_pdrop": 0 for x in ("embd", "attn", "resid") if config is GPT2}
        g = gk.load_pretrained(saved(tmp_path, config | rates | {option: rate}))
        return evaluate(g, [g.outputs["logits"]], {"input_ids": IDS}, training=training)[0]

    plain = logits(0.5, False)
    np.testing.assert_allclose(logits(1e-9, True), plain, atol=1e-5)
    assert abs(logits(0.5, True) - plain).max() > 0.1


def test_a_gpt2_with_adapters_is_the_graph_that_stored_fits_name(tmp_path):
    g = gk.load_pretrained(saved(tmp_path, GPT2))
    gk.nn.lora(g, "c_attn", 2, 4)
    digest = hashlib.sha256(repr(graph_digest.fingerprint(g, marks=False)).encode()).hexdigest()
    assert digest[:8] == "17923088"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shards_of_each_type_give_their_exact_values(dtype, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    tensors = {name: torch.tensor(x).to(getattr(torch, dtype)) for name, x in random_weights(LLAMA).items()}
    homes = {name: f"part {n % 3}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), "utf-8-sig", newline="\r\n")
    g = gk.load_pretrained(str(tmp_path), 3, "length")
    assert_holds(g, {name: x.float().numpy() for name, x in tensors.items()})
    assert g.outputs["logits"].shape == (3, "length", VOCABULARY)


def test_an_old_gpt2_file_keeps_its_names_and_drops_its_masks(tmp_path):
    weights = {name.removeprefix("transformer."): x for name, x in random_weights(GPT2).items()}
    masks = {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "h.0.attn.masked_bias": np.array(-1e4)}
    assert_holds(gk.load_pretrained(saved(tmp_path, GPT2, weights | masks)), weights)


def test_a_tied_table_is_one_parameter_however_it_was_saved(tmp_path):
    weights = random_weights(LLAMA)
    both = weights | {"lm_head.weight": weights["model.embed_tokens.weight"].copy()}
    assert_holds(gk.load_pretrained(saved(tmp_path, LLAMA, both)), weights)
    head_alone = {name: x for name, x in both.items() if "embed" not in name}
    assert_holds(gk.load_pretrained(saved(tmp_path, LLAMA, head_alone)), head_alone)
    both["lm_head.weight"][3, 3] += 1
    with pytest.raises(gk.DataError, match=r"tie_word_embeddings, but its 'lm_head\.weight' differs"):
        gk.load_pretrained(saved(tmp_path, LLAMA, both))


def test_all_that_is_wrong_with_the_weights_is_named_at_once(tmp_path):
    weights, mlp = random_weights(LLAMA), "model.layers.1.mlp"
    weights["score.weight"] = weights.pop("model.norm.weight")
    weights[f"{mlp}.up_proj.weight"] = weights[f"{mlp}.up_proj.weight"].T.copy()
    weights[f"{mlp}.down_proj.weight"] = weights[f"{mlp}.down_proj.weight"].astype("int8")
    with pytest.raises(gk.DataError) as caught:
        gk.load_pretrained(saved(tmp_path, LLAMA, weights))
    assert str(caught.value).splitlines()[1:] == [
        "  missing: 'model.norm.weight'",
        "  extra: 'score.weight'",
        f"  misshapen: '{mlp}.up_proj.weight' is [24, 37] instead of [37, 24]",
        f"  not F32, F16 or BF16: '{mlp}.down_proj.weight' is I8",
    ]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"model_type": "gemma"}, "model_type is 'gemma'"),
        (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling.rope_type is 'yarn'"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.type is 'dynamic'"),
        (LLAMA | {"rope_parameters": LLAMA3}, "original_max_position_embeddings is missing"),
        (LLAMA | {"rope_scaling": {"rope_type": None, "type": "yarn"}}, "rope_scaling.type is 'yarn'"),
        (LLAMA | {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention is"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved is True"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config is"),
        (LLAMA | {"auto_map": {"AutoModel": "own.Model"}}, "auto_map is"),
        (LLAMA | {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        (LLAMA | {"hidden_size": "24"}, "hidden_size is '24'"),
        (LLAMA | {"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        (LLAMA | {"num_key_value_heads": 3}, "must divide the 4 heads"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        (VARIANTS["qwen3"] | {"layer_types": ["linear_attention"] * 2}, "layer_types is"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention is True"),
        ([], "no JSON object"),
    ],
)
def test_a_configuration_is_refused_by_name_before_weights_are_sought(config, words, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(gk.DataError, match=words):
        gk.load_pretrained(tmp_path)


def test_entries_that_are_no_options_are_reported(tmp_path, caplog):
    gk.load_pretrained(saved(tmp_path, LLAMA | {"house_style": 2, "rope_parameters": {"twist": 1}}))
    assert "['house_style', 'rope_parameters.twist']" in caplog.text


def test_files_that_cannot_be_used_are_named(tmp_path):
    def refused(words, source=None):
        with pytest.raises(gk.DataError, match=words):
            gk.load_pretrained(source or folder)

    folder = saved(tmp_path / "model", LLAMA)
    refused("is a file", folder / "config.json")
    refused("no folder", tmp_path / "absent")
    refused("no config.json", tmp_path)
    outside = shutil.move(folder / "model.safetensors", tmp_path / "outside.safetensors")
    (folder / "pytorch_model.bin").write_bytes(b"")
    refused("never read")
    index = folder / "model.safetensors.index.json"
    for shard in ("../outside.safetensors", str(outside), "..\\outside.safetensors", "pytorch_model.bin", 7):
        index.write_text(json.dumps({"weight_map": {"w": shard}}))
        refused("no safetensors file in its folder")
    index.write_text(json.dumps({"weight_map": {"v": "a.safetensors", "w": "b.safetensors"}}))
    refused("lacks the shard 'a.safetensors', 'b.safetensors'")
    for shard in "ab":
        save_file({"w": np.zeros(1, "float32")}, folder / f"{shard}.safetensors")
    refused("'w' in both")
    (folder / "model.safetensors").write_bytes(outside.read_bytes()[:-5])
    refused("model.safetensors is damaged")


@pytest.mark.parametrize("variant", ["llama3", "gpt2-options"])
def test_a_damaged_configuration_gives_only_our_errors(variant, tmp_path):
    def read(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        gk.load_pretrained(tmp_path)

    saved(tmp_path, VARIANTS[variant])
    assert refusals(read, of_values(VARIANTS[variant]))
    with pytest.raises(gk.DataError, match="nested past the limit of 32"):
        read(VARIANTS[variant] | {"notes": json.loads("[" * 40 + "]" * 40)})


def test_a_damaged_header_of_the_weights_gives_only_our_errors(tmp_path):
    saved(tmp_path, GPT2)
    good = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(good[:8], "little")

    def read(header):
        (tmp_path / "model.safetensors").write_bytes(header + good[end:])
        gk.load_pretrained(tmp_path)

    assert refusals(read, of_bytes(good[:end]))


def test_a_name_is_fetched_from_one_commit_and_then_needs_no_network(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    remote, cache, asked = saved(tmp_path / "remote", LLAMA), tmp_path / "c0ffee", []
    (remote / "model.safetensors").rename(remote / "only.safetensors")
    (remote / "model.safetensors.index.json").write_text('{"weight_map": {"w": "only.safetensors"}}')
    cache.mkdir()

    def download(name, file, revision):
        asked.append(revision)
        if name != "some/model":
            raise OSError("404: not found")
        if (cache / file).exists():
            return str(cache / file)
        if not remote.exists():
            raise hub.errors.LocalEntryNotFoundError("no connection")
        if not (remote / file).exists():
            raise hub.errors.EntryNotFoundError(file)
        return shutil.copy(remote / file, cache)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert_holds(gk.load_pretrained("some/model"), random_weights(LLAMA))
    assert asked == [None] + ["c0ffee"] * 6
    (remote / "adapter_config.json").write_text("{}")
    with pytest.raises(gk.DataError, match="holds an adapter"):
        gk.load_pretrained("some/model")
    (cache / "adapter_config.json").unlink()
    shutil.rmtree(remote)
    assert_holds(gk.load_pretrained("some/model"), random_weights(LLAMA))
    (cache / "only.safetensors").unlink()
    with pytest.raises(gk.DataError, match=r"did not give its only\.safetensors: no connection"):
        gk.load_pretrained("some/model")
    with pytest.raises(gk.DataError, match=r"no folder 'some/typo', and the Hugging Face Hub .* 404"):
        gk.load_pretrained("some/typo")


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_not_passed_over(tmp_path, file):
    (saved(tmp_path, LLAMA) / file).write_text("{}")
    with pytest.raises(gk.DataError, match=rf"holds an adapter \({file}\)"):
        gk.load_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(gk.DataError, match="holds an adapter"):
        gk.load_pretrained(tmp_path)


def test_only_a_name_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_holds(gk.load_pretrained(saved(tmp_path, GPT2)), random_weights(GPT2))
    with pytest.raises(gk.DataError, match="pip install huggingface_hub"):
        gk.load_pretrained("some/model")


def test_nf4_gives_the_logits_of_transformers_with_the_weights_widened_beforehand(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    g = gk.load_pretrained(saved(tmp_path, VARIANTS["llama3"]), *IDS.shape, weights="nf4")
    storages = parameter_info.storages(g)
    assert not parameter_info.trainable(g)
    assert {name: each for name, each in storages.items() if "proj" not in name or each != "nf4"} == {
        "model.embed_tokens.weight": "int8",
        "lm_head.weight": "int8",
    }
    session = gk.build_inference_session(g, device="cpu")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    twin.load_state_dict({name: torch.tensor(session.read_param(name)) for name in g.parameters})
    assert_close(session.run({"input_ids": IDS})[0], twin(torch.tensor(IDS)).logits.detach(), 2e-5, "logits")
    with pytest.raises(gk.InputError, match="weights must be None or one of 'bf16', 'int8', 'nf4'"):
        gk.load_pretrained(tmp_path, weights="int4")


def test_values_outlast_their_file_but_not_a_write_to_it(tmp_path):
    g = gk.load_pretrained(saved(tmp_path, LLAMA))
    before, pickled, path = values(g), pickle.dumps(g), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        path.unlink()
        assert_holds(g, before)
        file.truncate(100)
    with pytest.raises(gk.DataError, match="has been written to since the model was loaded"):
        values(g)
    assert_holds(pickle.loads(pickled), before)


def test_a_nan_that_the_files_hold_does_not_keep_a_checkpoint_from_being_saved(tmp_path):
    weights, name, path = random_weights(GPT2), "transformer.wpe.weight", tmp_path / "saved"
    weights[name][-1] = np.nan
    session = gk.build_inference_session(gk.load_pretrained(saved(tmp_path, GPT2, weights)), device="cpu")
    for _ in range(2):
        session.save_checkpoint(path)
    session.set_parameter(name, weights[name][::-1])
    with pytest.raises(gk.TrainingError, match="not finite"):
        session.save_checkpoint(path)
