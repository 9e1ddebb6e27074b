"""The readers of other programs' files: peft's adapters, generation_config.json and conversations."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import gradkiln as gk
from gradkiln.deploy.exchange.peft_config import CONFIG_FILE, WEIGHTS_FILE
from gradkiln.deploy.generate.choices import chosen, configured
from gradkiln.deploy.module.generation import ALWAYS, Choice
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.pretrained.generation_config import read_generation_config
from gradkiln.frontend.pretrained.source import Folder
from gradkiln.frontend.provenance import provenance_of

from support.mutations import COUNT, of_bytes, of_json, of_tensor_headers, of_values, refusals
from support.operators import evaluate
from support.paths import STORED
from support.pretrained import LLAMA, VOCABULARY, saved, word_tokenizer

# peft 0.22 wrote the adapter, for `saved(folder, LLAMA)`, and transformers 5.27 the generation_config.json.
KEPT = STORED / "exchange"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(KEPT, tmp_path / "files")


@pytest.fixture
def adapted(folder, tmp_path):
    """Loads the adapter with other contents in one file. A refusal must leave the graph as it was."""
    base, unused = saved(tmp_path / "base", LLAMA), []

    def state(g):
        return list(g.parameters), parameter_info.trainable(g), id(g.outputs["logits"])

    def load(data, name=CONFIG_FILE):
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        g = unused.pop() if unused else gk.load_pretrained(base)
        before = state(g)
        try:
            gk.load_adapter(g, folder)
        except gk.DataError:
            assert state(g) == before and not provenance_of(g).adapters
            unused.append(g)
            raise
        return g

    return load


def options():
    return json.loads((KEPT / CONFIG_FILE).read_text())


def test_a_stored_adapter_gives_the_logits_that_peft_gave(adapted):
    g = adapted(options())
    (logits,) = evaluate(g, [g.outputs["logits"]], {"input_ids": [[3, 1, 4]]}, training=False)
    np.testing.assert_allclose(logits[0, -1, :4], [-1.818608, 0.147962, 0.787360, 1.624563], atol=2e-5)


def test_an_adapters_options(adapted):
    good = {key: value for key, value in options().items() if value is not None}
    assert refusals(adapted, of_json(good, COUNT // 2)) > COUNT / 2


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_adapters_weights(adapted):
    good = (KEPT / WEIGHTS_FILE).read_bytes()
    mutants = [*of_bytes(good, COUNT // 3), *of_tensor_headers(good)]
    tensors = load_file(KEPT / WEIGHTS_FILE)
    for name, x in tensors.items():
        others = x[:0], x[None], x.ravel()[0:1].reshape(()), x > 0, x.astype("c8"), x.astype("f8") * 1e300
        mutants += [save(tensors | {name: other}) for other in others]
    assert refusals(lambda data: adapted(data, WEIGHTS_FILE), mutants) > COUNT


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"r": 2**31 - 1}, "r is 2147483647, but it must be an integer from 1 to 65,536"),
        ({"r": 2**16}, r"lora_A.weight' is float32 \[2, 24\]"),
        ({"rank_pattern": {"v_proj": 0.5}}, "rank_pattern is"),
        ({"rank_pattern": {"v_proj": 3.5}}, "rank_pattern is"),
        ({"rank_pattern": {"v_proj": 1e30}}, "rank_pattern is"),
        ({"target_modules": "a{99999999999999999999}"}, "no regular expression"),
        ({"target_modules": "(" * 5000 + ")" * 5000}, "no regular expression"),
        ({"target_modules": "a|" * 2**20}, "past the limit of 1,048,576"),
        ({"alpha_pattern": dict.fromkeys(map(str, range(2**16 + 1)), 1)}, "more than 65,536"),
    ],
    ids=range(9),
)
def test_adapters_past_the_limits(adapted, change, named):
    with pytest.raises(gk.DataError, match=named):
        adapted(options() | change)


def test_a_stored_generation_config(folder):
    found = configured(read_generation_config(Folder(folder)), VOCABULARY, asked_for=False)
    assert found == Choice(0.7, 20, 0.9, 1.1, (2, 7), ((6, 1), (2, 3), (7, 3), (5, ALWAYS)))


def test_generation_configs(folder):
    path = folder / "generation_config.json"

    def read(data):
        path.write_bytes(data)
        choice = configured(read_generation_config(Folder(folder)), VOCABULARY, asked_for=False)
        assert chosen(choice, {}, VOCABULARY) == choice and 0 <= choice.top_k <= VOCABULARY
        assert all(0 <= token < VOCABULARY and 0 < count <= ALWAYS for token, count in choice.bans)

    assert refusals(read, of_json(json.loads(path.read_text()))) > COUNT


@pytest.mark.parametrize("name", ["generation_config.json", CONFIG_FILE])
@pytest.mark.parametrize(
    ("text", "named"), [("{}" + " " * 2**24, "16 MiB"), ("[" * 10**5, "limit of 32")], ids=["long", "deep"]
)
def test_json_past_the_limits(adapted, tmp_path, name, text, named):
    if name != CONFIG_FILE:
        (tmp_path / "base" / name).write_text(text)
    with pytest.raises(gk.DataError, match=f"{name}.*{named}"):
        adapted(text.encode(), name)


def test_stored_conversations():
    found = gk.read_chats(KEPT / "chats.jsonl", word_tokenizer())
    assert [text["input_ids"].tolist() for text in found] == [
        [3, 4, 0, 1, 5, 6, 0, 2, 7, 8, 0],
        [9, 10, 11, 0],
        [1, 12, 0, 2, 13, 0, 1, 14, 0, 2, 15, 0],
    ]
    learnt = [np.flatnonzero(text["labels"] >= 0).tolist() for text in found]
    assert learnt == [[8, 9, 10], [2, 3], [4, 5, 10, 11]]


def test_conversations_are_refused_by_line_and_none_is_dropped(folder):
    path, tokenizer = folder / "chats.jsonl", word_tokenizer()
    good = path.read_bytes()
    records = of_values(list(map(json.loads, good.splitlines())))
    mutants = [*of_bytes(good), *("\n".join(map(json.dumps, each)).encode() for each in records)]

    def read(data):
        path.write_bytes(data)
        try:
            found = gk.read_chats(path, tokenizer)
        except gk.DataError as error:
            assert f"{path}, line " in str(error) or not data.strip() or data[0] >= 0xFE
            raise
        assert len(found) == sum(bool(line.strip()) for line in data.splitlines())

    assert refusals(read, mutants) > COUNT


def test_conversations_past_the_limits(folder):
    path, tokenizer = folder / "chats.jsonl", word_tokenizer()
    turns = [{"role": role, "content": "w4"} for role in ["user", "assistant"] * 2049]
    for record, named in (
        ({"prompt": "w4 " * 2**23, "completion": "w5"}, "line 1: .*past the limit of 16,777,216"),
        ({"messages": turns}, "line 1: it has 4,098 messages, past the limit of 4,096"),
    ):
        path.write_text(json.dumps(record))
        with pytest.raises(gk.DataError, match=named):
            gk.read_chats(path, tokenizer)
    with open(path, "r+b") as file:
        file.truncate(2**33 + 1)
    with pytest.raises(gk.DataError, match="past the limit of 8,589,934,592"):
        gk.read_chats(path, tokenizer)
    path.unlink()
