import json
import re
import runpy
import sys

import pytest

from support.paths import EXAMPLES
from support.pretrained import LLAMA, VOCABULARY, saved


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


def test_finetune_learns_completions_of_different_lengths(run, tmp_path):
    pairs = [{"prompt": "w1", "completion": "w7 w8 w9"}, {"prompt": "w2 w3 w4", "completion": "w5"}]
    file = tmp_path / "pairs.jsonl"
    file.write_text("\r\n".join(map(json.dumps, pairs * 20)) + "\r\n\r\n", "utf-8-sig")
    after = run("finetune.py", file, "--epochs", 8, "--lr", 0.01, "--targets", "down_proj").split("after:")[1]
    assert "'w1' -> 'w7 w8 w9'" in after and "'w2 w3 w4' -> 'w5'" in after
    with pytest.raises(SystemExit, match="there are 4 pairs"):
        run("finetune.py", file, "--limit", 1)
    for line, words in (
        ('{"prompt": "w1"}', "line 1: it needs"),
        ('{"prompt": " ", "completion": "w1"}', "each need a token"),
    ):
        file.write_text(f"{line}\n" * 7)
        with pytest.raises(SystemExit, match=words):
            run("finetune.py", file)
