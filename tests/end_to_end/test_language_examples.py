import json
import re
import runpy
import sys

import pytest

from support.paths import EXAMPLES
from support.pretrained import LLAMA, VOCABULARY, saved, word_tokenizer


@pytest.fixture
def run(tmp_path, any_device, monkeypatch, capsys):
    """Runs an example on a tiny model whose words are w1, w2 and so on."""
    tokenizers = pytest.importorskip("tokenizers")
    words = {"</s>": 0} | {f"w{n}": n for n in range(1, VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=4)
    tokenizer.enable_truncation(2)
    tokenizer.save(str(saved(tmp_path, LLAMA | {"num_hidden_layers": 1}) / "tokenizer.json"))
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        given = [name, "--model", tmp_path, "--device", any_device, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, given)))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_generate_continues_a_prompt(run, monkeypatch):
    assert re.fullmatch(r"w1 w2( w\d+){5}\n", run("generate.py", "w1 w2", "--tokens", 5, "--temperature", 1))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match="pip install 'tokenizers<1'"):
        run("generate.py")


def test_finetune_goes_from_chats_to_a_generator_and_resumes_exactly(run, tmp_path, user_cache):
    word_tokenizer().save_pretrained(tmp_path)
    turns = [{"role": "user", "content": "w4"}, {"role": "assistant", "content": "w7 w8 w9"}]
    lines = [{"messages": turns}, {"prompt": "w10 w11 w12", "completion": "w5"}]
    file = tmp_path / "chats.jsonl"
    file.write_text("\r\n".join(map(json.dumps, lines * 20)) + "\r\n\r\n", "utf-8-sig")

    def fit(folder, *more):
        given = "--out", tmp_path / folder, "--length", 23, "--lr", 0.01, "--targets", "down_proj"
        return run("finetune.py", file, *given, *more)

    fit("stopped", "--epochs", 5)
    for folder in ("stopped", "whole"):
        answers = fit(folder, "--epochs", 12)
        assert "w4 </s> assistant' -> 'w7 w8 w9'" in answers and "'w10 w11 w12' -> 'w5'" in answers
    for name in ("adapter/adapter_model.safetensors", "merged/model.safetensors"):
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    with pytest.raises(SystemExit, match="line 5 needs 7"):
        fit("short", "--length", 6)
