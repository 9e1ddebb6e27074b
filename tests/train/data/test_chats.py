import json

import numpy as np
import pytest

import gradkiln as gk

from support.pretrained import CHAT_TEMPLATE, word_tokenizer


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return json.dumps({"messages": messages}, ensure_ascii=False)


LINES = [chat("w5\u2028w6", "w7 w8", "w9", "w10"), '{"prompt": "w4 w5", "completion": "w6"}']


def read(tmp_path, content, tokenizer=None):
    """With the tokens that are learnt in capitals."""
    (path := tmp_path / "chat.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    tokenizer, found = tokenizer or word_tokenizer(), []
    for text in gk.read_chats(path, tokenizer):
        words = np.array(tokenizer.convert_ids_to_tokens(text["input_ids"].tolist()))
        assert ((text["labels"] == text["input_ids"]) | (text["labels"] == -100)).all()
        found.append(" ".join(np.where(text["labels"] == -100, words, np.char.upper(words))))
    return found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r\n \t\r\n\n"])
def test_only_the_assistant_is_learnt_however_the_file_was_saved(encoding, between, tmp_path):
    assert read(tmp_path, (between.join(LINES) + between).encode(encoding)) == [
        "user w5 w6 </s> assistant W7 W8 </S> user w9 </s> assistant W10 </S>",
        "w4 w5 W6 </S>",
    ]


def test_a_turn_that_the_template_rewrites_later_is_learnt_as_it_would_be_said(tmp_path):
    thinking = CHAT_TEMPLATE.replace(
        "{{ m.content", "{{ 'w50 ' * (loop.last and m.role != 'user') }}{{ m.content"
    )
    assert read(tmp_path, LINES[0], word_tokenizer(thinking)) == [
        "user w5 w6 </s> assistant W50 W7 W8 </S>",
        "user w5 w6 </s> assistant w7 w8 </s> user w9 </s> assistant W50 W10 </S>",
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"messages": [', "it is not JSON"),
        (b'{"prompt": "caf\xe9"}', "it is not valid UTF-8"),
        (b"[" * 100_000, ".*nested"),
        (b'{"prompt": "w4"}', "it needs a list"),
        (b'{"prompt": " ", "completion": "w4"}', "a prompt and its completion each need a token"),
        (b'{"messages": [{"role": "gpt", "content": "w4"}]}', 'message 1 needs a "role"'),
        (chat("w4", None).encode(), "message 2 needs a text"),
        (chat("w4").encode(), "the assistant says nothing"),
        (b'{"system": "w4", "messages": []}', 'its "system" would change the text'),
        (b'{"messages": [{"role": "assistant", "content": "w4", "weight": 0}]}', 'message 1 has a "weight"'),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_by_its_number(line, words, tmp_path):
    with pytest.raises(gk.DataError, match=rf"chat\.jsonl, line 3: {words}"):
        read(tmp_path, LINES[0].encode() + b"\r\n\r\n" + line)


def test_what_else_is_wrong_is_named(tmp_path):
    for template, words in (
        (None, "no chat_template"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: roles must alternate"),
        (CHAT_TEMPLATE.replace("%}assistant", "%}system"), "does not write message 4 after"),
    ):
        with pytest.raises(gk.DataError, match=words):
            read(tmp_path, LINES[0], word_tokenizer(template))
    with pytest.raises(gk.DataError, match="no conversations"):
        read(tmp_path, "\n")
    with pytest.raises(gk.DataError, match="cannot read"):
        gk.read_chats(tmp_path / "absent", word_tokenizer())
    with pytest.raises(gk.InputError, match="tokenizer of transformers"):
        gk.read_chats(tmp_path / "chat.jsonl", "gpt2")
