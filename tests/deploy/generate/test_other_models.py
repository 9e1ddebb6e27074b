"""Models that say in their own way what looks back, and models with an encoder."""

import logging

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text
from gradkiln.deploy.generate.generator import parts_of
from gradkiln.frontend.generation import caches

from support.generation import assert_greedy, tiny, translator, uncached
from support.operators import assert_close

PROMPT = [2, 0, 5, 1, 1, 3, 4]


def places(g, x):
    return g._iota(x.shape[1], 1), g._iota(x.shape[1])


def spelt_out(g, x):
    queries, keys = places(g, x)
    scores = g.matmul_bt(g.rope(x), 2 * x) + g.where(g.abs(queries - keys - 2) < 3, 0.0, -3e38)
    return g.softmax(scores) @ g.tanh(x)


def in_chunks(g, x):
    """Its mask is no function of the distance, and its tokens hide some keys."""
    queries, keys = places(g, x)
    chunks = [g._emit("quotient", each, g.scalar(3, "int32")) for each in (queries, keys)]
    mask = g.where(keys > queries, False, g.equal(*chunks))
    heads = 3 * g.rope(x)[:, None]
    return (
        g.attention(heads, heads, heads, mask=g._emit("and", mask, x[:, None, None, :, 0] > -0.5))[:, 0] + x
    )


@pytest.mark.parametrize("logits", [spelt_out, in_chunks])
def test_masks_are_proved_causal_and_followed(logits, any_device, monkeypatch):
    monkeypatch.setattr(caches, "PAGE", 8)
    g = tiny(logits)
    with gk.Generator(g, capacity=14, device=any_device) as generator:
        expected = uncached(g, PROMPT, generator.generate(PROMPT, 7))[-1]
        assert_close(last_text(generator).scores()[0], expected, 2e-5, "logits")


def test_a_model_that_changes_past_some_length_has_that_many_positions():
    def logits(g, x):
        position = g.cast(g._iota(x.shape[1], 1), "float32")
        return x + g.cos(position * g.where(g.max(position) < 20, 1.0, 0.5))

    with pytest.raises(gk.InputError, match=r"has 20 positions.*its cos may mix positions"):
        gk.Generator(tiny(logits), capacity=21)


def test_an_encoder_runs_once_at_any_length(device, caplog):
    g, sources = translator(), np.random.default_rng(0).integers(11, size=(2, 9))
    caplog.set_level(logging.INFO, "gradkiln")
    with gk.Generator(g, capacity=12, batch=2, device=device) as generator:
        for prompts, given in (([PROMPT, PROMPT[:6]], sources), ([[1]], sources[1:, :5])):
            texts = generator.generate(prompts, 5, inputs={"input_ids": given})
            for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
                assert_greedy(g, prompt, text, 5, {"input_ids": given[row : row + 1]})
        expected = uncached(g, [1], text, {"input_ids": given})[-1]
        assert_close(last_text(generator).scores()[0], expected, 2e-5, "logits")
        assert caplog.text.count("compiled run") == 4
        for inputs, words in (
            (None, "no value for the input 'input_ids'"),
            ({"input_ids": sources}, "a row for each prompt"),
            ({"input_id": sources}, "did you mean"),
            ({"input_ids": [[11]]}, "id 11 is out of range"),
        ):
            with pytest.raises(gk.InputError, match=words):
                generator.generate([1], 1, inputs=inputs)


def test_an_imported_model_writes_what_transformers_does(any_device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=37, num_hidden_layers=1, sliding_window=4, initializer_range=0.5, **sizes
    )
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.tensor([PROMPT])
    model.generation_config.update(repetition_penalty=1.4, eos_token_id=None)
    g = gk.from_torch(model, {"input_ids": ids, "use_cache": False}, named_sizes={"input_ids": {1: "seq"}})
    with gk.Generator(g, capacity=20, device=any_device) as generator:
        assert PROMPT + generator.generate(PROMPT, 13) == model.generate(ids, max_new_tokens=13)[0].tolist()
        # The repeated heads of keys are cached once.
        assert parts_of(generator).stages.layout.state["cache.0"] == 2 * 20 * 4 * 4
