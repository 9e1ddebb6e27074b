import itertools
import json

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.generate.generator import parts_of

from support.generation import tiny
from support.pretrained import LLAMA, saved

LOGITS = np.array([-1.0, 4.0, 3.0, 2.5, -0.4, 1.1])


def constant_model():
    return tiny(lambda g, x: x * 0 + LOGITS)


def penalized(prompt, count, penalty):
    text = list(prompt)
    for _ in range(count):
        lowered = np.where(LOGITS < 0, LOGITS * penalty, LOGITS / penalty)
        text.append(int(np.where(np.isin(np.arange(6), text), lowered, LOGITS).argmax()))
    return text[len(prompt) :]


def test_each_row_is_penalized_for_its_own_tokens(device):
    prompts = [[1], [0, 2, 4]]
    with gk.Generator(constant_model(), capacity=9, batch=2, device=device) as generator:
        for penalty in (1.5, 5, 0.1):
            texts = generator.generate(prompts, 6, repetition_penalty=penalty)
            assert texts == [penalized(prompt, 6, penalty) for prompt in prompts]


def test_a_configuration_gives_the_defaults(any_device):
    def generator(**config):
        return gk.Generator(constant_model(), capacity=40, device=any_device, generation_config=config)

    early = generator(eos_token_id=[1, 99], min_new_tokens=3, begin_suppress_tokens=[2], num_beams=1)
    assert (early.generate([0], 9), early.generate([0], 5, stop=[])) == ([3, 2, 2], [3, 2, 2, 1, 1])
    draws = generator(do_sample=True, temperature=50.0, top_k=2, suppress_tokens=[1], min_p=None)
    assert set(draws.generate([0], 39)) == {2, 3} and draws.generate([0], 9, temperature=0) == [2] * 9
    for config, words in (({"num_beams": 4}, "has no 'num_beams'"), ({"top_p": "most"}, "top_p must be")):
        with pytest.raises(gk.InputError, match=f"{words}.*generation_config={{}}"):
            generator(**config)


def test_load_pretrained_reads_the_configuration(tmp_path, caplog):
    folder = saved(tmp_path, LLAMA)
    (folder / "generation_config.json").write_text(json.dumps({"no_repeat_ngram_size": 3, "eos_token_id": 5}))
    g = gk.load_pretrained(folder)
    assert parts_of(gk.Generator(g, generation_config={})).stages.layout.defaults.stop == ()
    assert "no_repeat_ngram_size" not in caplog.text
    assert parts_of(gk.Generator(g)).stages.layout.defaults.stop == (5,)
    assert "without 'no_repeat_ngram_size'" in caplog.text


def test_streams_give_the_same_tokens_though_they_take_turns(any_device):
    g = tiny(lambda g, x: gk.nn.Attention(g, "mix", 6, 1, causal=True)(x))
    config = {"begin_suppress_tokens": [0, 1, 2]}
    with gk.Generator(g, capacity=30, device=any_device, generation_config=config) as generator:
        drawn = {"temperature": 1, "repetition_penalty": 2, "seed": 5}
        texts = [generator.generate([n], 12, **drawn) for n in (1, 4)]
        streams = [generator.stream([n], 12, **drawn) for n in (1, 4)]
        assert list(zip(*streams, strict=True)) == list(zip(*texts, strict=True))
        stop = texts[0][-1]
        assert list(generator.stream([1], 12, stop=stop, **drawn)) == texts[0][: texts[0].index(stop)]
        unfinished = generator.stream([1], 12, **drawn)
        assert list(itertools.islice(unfinished, 3)) == texts[0][:3]
        for prompt, words in (([[1]], "one prompt"), ([9], "out of range")):
            with pytest.raises(gk.InputError, match=words):
                generator.stream(prompt, 1)
    with pytest.raises(gk.InputError, match="closed"):
        next(unfinished)
