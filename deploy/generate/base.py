"""What a Generator does, whether it has a graph or was loaded from a file."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self, Unpack

import numpy as np

from ...ir.support.checks import check_name, listed, whole_number
from ...ir.support.errors import InputError
from ...train.engine.arrays import as_array
from ..module.generation import Layout
from .choices import Keywords, check_tokens, chosen
from .text import BoundStages, Request, Text


class BaseGenerator(ABC):
    def __init__(self, layout: Layout, seed: int) -> None:
        self._layout, self._seeds = layout, np.random.default_rng(seed)
        # What the caches hold.
        self._text: Text | None = None

    @abstractmethod
    def _turn(self) -> contextlib.AbstractContextManager[None]:
        """Around all work on the device. It refuses once the generator is closed."""

    @abstractmethod
    def _encoded(self, inputs: dict[str, np.ndarray]) -> BoundStages:
        """Runs the encoder, if there is one, and gives the stages that read what it made."""

    @abstractmethod
    def close(self) -> None:
        """Frees the device memory, except weights that a Session shares."""

    def generate(self, prompt: Any, max_new_tokens: int, **keywords: Unpack[Keywords]) -> list[Any]:
        """The ids that follow a list of ids, or a list of those for a list of prompts of any lengths.

        The keywords are temperature, top_k, top_p, repetition_penalty, stop, seed and inputs. The model's
        generation_config gives their defaults.
        """
        several = _is_several(prompt)
        with self._turn():
            request, inputs = self._checked(prompt if several else [prompt], max_new_tokens, keywords)
            texts: list[list[int]] = [[] for _ in request.prompts]
            if request.new_tokens:
                text = self._started(request, inputs)
                while not text.is_finished:
                    text.advance(eagerly=False)
                texts = text.written
        return texts if several else texts[0]

    def stream(self, prompt: Any, max_new_tokens: int, **keywords: Unpack[Keywords]) -> Iterator[int]:
        """As `generate` for one prompt, but each id is given as soon as it is chosen."""
        if _is_several(prompt):
            raise InputError("stream takes one prompt, a list of token ids: generate takes several")
        with self._turn():
            return self._streamed(*self._checked([prompt], max_new_tokens, keywords))

    def _streamed(self, request: Request, inputs: dict[str, np.ndarray]) -> Iterator[int]:
        """It holds no turn between tokens. If another call has used the caches, it reads its text again."""
        given, text = list[int](), None
        while len(given) < request.new_tokens and not (text and text.is_finished):
            with self._turn():
                if text is None or text is not self._text:
                    text = self._started(request.after(given), inputs)
                before = len(text.written[0])
                text.advance(eagerly=True)
            given += text.written[0][before:]
            yield from text.written[0][before:]

    def _started(self, request: Request, inputs: dict[str, np.ndarray]) -> Text:
        self._text = None
        self._text = Text(self._encoded(inputs), self._layout, request)
        return self._text

    def _checked(self, given: Any, count: int, keywords: Keywords) -> tuple[Request, dict[str, np.ndarray]]:
        batch, capacity, vocabulary = self._layout[:3]
        prompts, count = [_prompt(each, vocabulary) for each in given], whole_number(count, "max_new_tokens")
        choice, seed = chosen(self._layout.defaults, keywords, vocabulary), keywords.get("seed")
        if len(prompts) > batch:
            raise InputError(f"there are {len(prompts)} prompts, but the Generator has batch={batch}")
        if (longest := max(map(len, prompts))) + count > capacity:
            raise InputError(
                f"a prompt of {longest} tokens and {count} new ones need a capacity of {longest + count}, "
                f"but the Generator has capacity={capacity}"
            )
        inputs = self._inputs(keywords.get("inputs"), len(prompts))
        if seed is None:
            seed = int(self._seeds.integers(2**32)) if choice.temperature else 0
        return Request(prompts, count, choice, whole_number(seed, "seed")), inputs

    def _inputs(self, given: Any, prompts: int) -> dict[str, np.ndarray]:
        """Copies, in which the spare rows repeat the others."""
        given, rows, arrays = {} if given is None else given, self._layout.rows, {}
        if not isinstance(given, Mapping):
            raise InputError(f"inputs are given as {{name: array}}, but got {type(given).__name__}")
        if given and not rows:
            raise InputError(f"the model reads nothing but its text, so it takes no input {listed(given)}")
        for name in given:
            check_name(name, rows, "input")
        if missing := [name for name in rows if name not in given]:
            raise InputError(f"no value for the input {listed(missing)}: pass inputs={{name: array}}")
        for name, axis in rows.items():
            array = as_array(given[name], f"input {name!r}")
            if axis is not None and array.shape[axis : axis + 1] != (prompts,):
                raise InputError(
                    f"input {name!r} needs a row for each prompt along axis {axis}, which is {prompts}, "
                    f"but got {list(array.shape)}"
                )
            arrays[name] = (
                array.copy() if axis is None else array.take(range(self._layout.batch), axis, mode="wrap")
            )
        return arrays

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def last_text(generator: BaseGenerator) -> Text:
    assert generator._text
    return generator._text


def _prompt(prompt: Any, vocabulary: int) -> np.ndarray:
    if isinstance(prompt, str | bytes):
        raise InputError("a prompt is a list of token ids: encode the text with the model's tokenizer")
    ids = as_array(prompt, "a prompt")
    if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
        raise InputError(f"a prompt is a list of one or more token ids, but got {prompt!r:.80}")
    check_tokens(ids.tolist(), vocabulary, "the prompt's token")
    return ids.astype(int)


def _is_several(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return any(map(np.iterable, prompt))
    return getattr(prompt, "ndim", 1) == 2 and len(prompt) > 0
