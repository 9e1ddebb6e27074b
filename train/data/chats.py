"""A file of conversations in JSON lines, as token ids with labels on what the assistant says."""

import codecs
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.support.checks import type_name
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import PathLike, as_path, file_errors
from ...ir.support.limits import check_size, parse_json
from .pad_values import IGNORED_LABEL

Labelled = tuple[list[int], list[bool]]

MOST_FILE_BYTES, MOST_LINE_BYTES, MOST_MESSAGES = 8 * 2**30, 16 * 2**20, 4096

_ROLES = ("system", "developer", "user", "assistant", "tool")
_UNREAD_KEYS = ("system", "chat_template_kwargs")


def read_chats(path: PathLike, tokenizer: Any) -> list[dict[str, Any]]:
    """The texts of a file, for `DataLoader.packed`: each has `input_ids`, `labels` and its `source`.

    A line has "messages", which go through the chat template of the `transformers` tokenizer, or a "prompt"
    and a "completion". Only the assistant's turns, or the completion, have labels.
    """
    if not (hasattr(tokenizer, "apply_chat_template") and getattr(tokenizer, "is_fast", False)):
        raise InputError(f"read_chats needs a fast tokenizer of transformers, but got {type_name(tokenizer)}")
    path, texts = as_path(path), []
    for number, line in _lines(path):
        source = f"{path}, line {number}"
        try:
            check_size(len(line), MOST_LINE_BYTES, "it")
            found = _texts(parse_json(line.decode()), tokenizer)
        # A template may raise anything at a conversation that it does not like.
        except Exception as error:
            raise DataError(f"{source}: {_reason(error)}") from None
        for ids, counted in found:
            labels = np.where(counted, ids, IGNORED_LABEL).astype("int32")
            texts.append({"input_ids": np.array(ids, "int32"), "labels": labels, "source": source})
    if not texts:
        raise DataError(f"{path} holds no conversations")
    return texts


def _reason(error: Exception) -> str:
    """JSON's own message would name line 1."""
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON: {error.msg} (column {error.colno})"
    return f"it is not valid UTF-8: {error}" if isinstance(error, UnicodeError) else str(error)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with file_errors(f"cannot read {path}", ValueError):
        check_size(path.stat().st_size, MOST_FILE_BYTES, "it")
        content = path.read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    # Files that were joined have a mark at the start of each part.
    lines = (line.removeprefix(codecs.BOM_UTF8) for line in content.splitlines())
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _texts(record: Any, tokenizer: Any) -> list[Labelled]:
    match record:
        case {"messages": list(messages)}:
            if found := [key for key in _UNREAD_KEYS if record.get(key)]:
                raise ValueError(
                    f'its "{found[0]}" would change the text, but only "messages" and "tools" are read'
                )
            _check(messages)
            return _conversation(messages, record.get("tools"), tokenizer)
        case {"prompt": str(prompt), "completion": str(completion)}:
            return [_pair(prompt, completion, tokenizer)]
    raise ValueError('it needs a list of "messages", or the texts "prompt" and "completion"')


def _check(messages: list[Any]) -> None:
    if len(messages) > MOST_MESSAGES:
        raise ValueError(f"it has {len(messages):,} messages, past the limit of {MOST_MESSAGES:,}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'message {number} needs a "role" among {_ROLES}')
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f'message {number} needs a text as its "content"')
        if message.get("weight") not in (None, 1):
            raise ValueError(
                f'message {number} has a "weight", but every turn of the assistant is learnt alike'
            )
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the assistant says nothing in it")
    if messages[0]["role"] == "assistant":
        raise ValueError("the assistant speaks first, and so answers nothing")


def _pair(prompt: str, completion: str, tokenizer: Any) -> Labelled:
    asked = tokenizer.encode(prompt, verbose=False)
    answer = tokenizer.encode(completion, add_special_tokens=False, verbose=False)
    answer += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not (asked and answer):
        raise ValueError("a prompt and its completion each need a token")
    return asked + answer, [False] * len(asked) + [True] * len(answer)


def _conversation(messages: list[Any], tools: Any, tokenizer: Any) -> list[Labelled]:
    """One text, unless the template rewrites a turn once others follow. Such a turn ends its own text."""
    if not tokenizer.chat_template:
        raise ValueError('the tokenizer has no chat_template: set one, or use "prompt" and "completion"')
    render = functools.partial(tokenizer.apply_chat_template, tools=tools, tokenize=False)
    spans: dict[str, list[tuple[int, int]]] = {}
    for turn in reversed([n for n, message in enumerate(messages) if message["role"] == "assistant"]):
        asked, answered = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1])
        if not answered.startswith(asked) or answered == asked:
            raise ValueError(
                f"the chat template does not write message {turn + 1} after its own prompt for it"
            )
        whole = next((text for text in spans if text.startswith(answered)), answered)
        spans.setdefault(whole, []).append((len(asked), len(answered)))
    return [_labelled(text, spans[text], tokenizer) for text in reversed(spans)]


def _labelled(text: str, spans: list[tuple[int, int]], tokenizer: Any) -> Labelled:
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends_a_turns_token = np.zeros(len(text) + 1, bool)
    for first, last in spans:
        ends_a_turns_token[first + 1 : last + 1] = True
    return encoded["input_ids"], ends_a_turns_token[[end for _, end in encoded["offset_mapping"]]].tolist()
