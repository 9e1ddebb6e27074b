"""Generator: text from a language model, through a cache of keys and values."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from ...frontend.analysis import fault_info
from ...frontend.graph import Graph
from ...frontend.pretrained.causality import find_model
from ...frontend.pretrained.decoding import MOST_EXACT, POSITION, TOKENS, prompt_graph, token_graph
from ...frontend.pretrained.sampling import NO_TOKEN, Sampling
from ...ir.support.errors import InputError
from ...train.build import options
from ...train.build.sessions import BuildOptions, TrainingOptions, build_engine
from ...train.engine.arrays import as_array, one_or_several, real_number, whole_number, word
from ...train.session import Session, engine_of, runner_of

_USUAL_CAPACITY = 512
# A prompt is read so many tokens at a time, except for a rest so short that single steps are quicker.
_CHUNK, _SHORT_REST = 32, 4
# Each look for a stop token waits for the device.
_STEPS_BETWEEN_LOOKS = 8
_TINY, _HUGE = 1e-30, 1e30


class Generator:
    """Continues prompts of token ids with a causal language model: a Graph, or a Session of one.

    A Session's weights are shared, so the text follows its training, and its precision is the default.
    A prompt and its continuation may be `capacity` tokens long: by default 512, or as many as the model has
    positions for. `batch` prompts run together. The other keywords are those of `build_inference_session`,
    except `bounds`. Plans are compiled when first needed. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: Graph | Session,
        *,
        capacity: int | None = None,
        batch: int = 1,
        **keywords: Unpack[BuildOptions],
    ) -> None:
        if keywords.get("bounds") is not None:
            raise InputError("a Generator takes no bounds=: its sizes are fixed by capacity= and batch=")
        if isinstance(model, Session):
            if keywords.get("share") not in (None, model):
                raise InputError("a Generator made from a Session shares that one, so it takes no share=")
            engine = engine_of(model)
            keywords = {"precision": engine.state.schema.precision.name, **keywords, "share": model}
            model = engine.graph
        self._model = find_model(options.check_graph(model))
        most = min([MOST_EXACT, *self._model.position_limits()])
        capacity = min(most, _USUAL_CAPACITY) if capacity is None else capacity
        self._capacity, self._batch = whole_number(capacity, "capacity", 2), whole_number(batch, "batch", 1)
        declared, _, self._vocabulary = self._model.logits.shape
        if isinstance(declared, int) and declared != batch:
            raise InputError(f"the graph's batch size is fixed, so batch must be {declared}, not {batch}")
        if capacity > most:
            raise InputError(f"the model has {most} positions, so capacity cannot be {capacity}")
        if self._vocabulary > MOST_EXACT:
            raise InputError(f"a vocabulary may have {MOST_EXACT} tokens, but this has {self._vocabulary}")
        self._keywords = TrainingOptions(**keywords)
        # The others share its weights, caches, tokens and position.
        self._greedy = self._build(token_graph(self._model, self._batch, self._capacity, None))
        self._keywords |= {"share": self._greedy, "device": None}
        self._samplers: dict[Sampling, Session] = {}
        self._reader: Session | None = None
        self._seeds = np.random.default_rng(keywords.get("seed", 0))

    def _build(self, graph: Graph) -> Session:
        engine = build_engine(graph, self._keywords, training=False)
        # A step is one chain of short kernels, in which sharing a launch is quicker than branching.
        engine.compiler.spec = dataclasses.replace(engine.compiler.spec, branches=False)
        # Each text starts afresh, so nothing that a faulty step leaves in the caches is ever read.
        engine.compiler.guarded = False
        return Session(engine, self._keywords.get("share"))

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: int | Iterable[int] | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        """The ids that follow a list of ids, or a list of those for a list of prompts of any lengths.

        At `temperature` zero each token is the likeliest. Above, it is drawn from the `top_k` likeliest,
        and then from the fewest whose share of the probability reaches `top_p`. Each call draws anew
        unless it gives a `seed`. A text ends before its first token that is among `stop`.
        """
        several = _is_several(prompt)
        prompts = [self._checked(each) for each in (prompt if several else [prompt])]
        count, stops = whole_number(max_new_tokens, "max_new_tokens"), self._stops(stop)
        if len(prompts) > self._batch:
            raise InputError(f"there are {len(prompts)} prompts, but the Generator has batch={self._batch}")
        if (longest := max(map(len, prompts))) + count > self._capacity:
            raise InputError(
                f"a prompt of {longest} tokens and {count} new ones need a capacity of {longest + count}, "
                f"but the Generator has capacity={self._capacity}"
            )
        # For the whole text, since all calls use the same caches.
        with runner_of(self._greedy).lock:
            session, settings = self._chooser(temperature, top_k, top_p, seed)
            texts = (
                self._continue(session, settings, prompts, count, stops) if count else [[] for _ in prompts]
            )
        return texts if several else texts[0]

    def _checked(self, prompt: Any) -> np.ndarray:
        if isinstance(prompt, str | bytes):
            raise InputError("a prompt is a list of token ids: encode the text with the model's tokenizer")
        ids = as_array(prompt, "a prompt")
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise InputError(f"a prompt is a list of one or more token ids, but got {prompt!r:.80}")
        self._check_tokens(ids.tolist(), "the prompt's token")
        (name,) = (name for name, x in self._model.graph.inputs.items() if x is self._model.ids)
        fault_info.check_ids(self._model.graph, name, ids, {})
        return ids

    def _stops(self, stop: Any) -> set[int]:
        stops = (
            set() if stop is None else {whole_number(each, "a stop token") for each in one_or_several(stop)}
        )
        self._check_tokens(stops, "the stop token")
        return stops

    def _check_tokens(self, ids: Iterable[int], what: str) -> None:
        for id in ids:
            if not 0 <= id < self._vocabulary:
                raise InputError(f"{what} {id} is out of range: it must be from 0 to {self._vocabulary - 1}")

    def _chooser(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> tuple[Session, dict[str, Any]]:
        """The Session that chooses tokens in this way, and its inputs."""
        engine_of(self._greedy)
        settings: dict[str, Any] = {}
        if top_k is not None:
            settings["top_k"] = min(whole_number(top_k, "top_k", 1), self._vocabulary)
        if top_p is not None:
            if not 0 < real_number(top_p, "top_p") <= 1:
                raise InputError(f"top_p must be above 0 and at most 1, but got {top_p!r}")
            settings["top_p"] = max(top_p, _TINY)
        seed = None if seed is None else whole_number(seed, "seed")
        if real_number(temperature, "temperature") == 0:
            if settings:
                raise InputError(f"sampling with {' and '.join(settings)} needs a temperature above zero")
            return self._greedy, {}
        settings["temperature"] = min(max(temperature, _TINY), _HUGE)
        settings["seed"] = word(int(self._seeds.integers(2**32)) if seed is None else seed)
        sampling = Sampling(top_k is not None, top_p is not None)
        if sampling not in self._samplers:
            graph = token_graph(self._model, self._batch, self._capacity, sampling)
            self._samplers[sampling] = self._build(graph)
        return self._samplers[sampling], settings

    def _continue(
        self,
        session: Session,
        settings: dict[str, Any],
        prompts: Sequence[np.ndarray],
        count: int,
        stops: set[int],
    ) -> list[list[int]]:
        """All rows stand at one position, so a longer prompt is still being read while others go on."""
        lengths = np.resize([len(each) for each in prompts], self._batch)
        # Spare rows and places are computed too, so they repeat tokens that the model has to read anyway.
        rows = [np.resize(ids, self._capacity) for ids in prompts]
        session.set_parameter(TOKENS, np.resize(rows, (self._batch, self._capacity)))
        position, last = self._read(min(lengths) - 1), max(lengths) + count - 1
        for name, value in {"lengths": lengths, **settings}.items():
            session.set_input(name, value)
        while True:
            steps = min(last - position, _STEPS_BETWEEN_LOOKS) if stops else last - position
            for _ in range(steps):
                session.step()
            position += steps
            written = session.read_param(TOKENS)[:, : position + 1].astype(int).tolist()
            whole = [written[row][len(ids) : len(ids) + count] for row, ids in enumerate(prompts)]
            texts = [_before(stops, text) for text in whole]
            if any(NO_TOKEN in text for text in texts):
                raise InputError("the model's logits are not finite: check its weights and its precision")
            if all(len(text) == count or text != uncut for text, uncut in zip(texts, whole, strict=True)):
                return texts

    def _read(self, count: int) -> int:
        """Fills the caches for the first `count` tokens, or nearly all. Gives the position reached."""
        self._greedy.set_parameter(POSITION, 0)
        chunks = (count + _CHUNK - 1 - _SHORT_REST) // _CHUNK
        if chunks:
            if self._reader is None:
                self._reader = self._build(prompt_graph(self._model, self._batch, self._capacity, _CHUNK))
            for _ in range(chunks):
                self._reader.step()
            # An id that was out of range is reported by the Session that met it.
            self._reader.wait()
            self._greedy.set_parameter(POSITION, min(count, chunks * _CHUNK))
        return min(count, chunks * _CHUNK)

    def close(self) -> None:
        """Frees the device memory, except weights that a Session shares."""
        with runner_of(self._greedy).lock:
            for session in (self._greedy, self._reader, *self._samplers.values()):
                if session:
                    session.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_several(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return any(map(np.iterable, prompt))
    return getattr(prompt, "ndim", 1) == 2 and len(prompt) > 0


def _before(stops: set[int], text: list[int]) -> list[int]:
    return text[: next((n for n, token in enumerate(text) if token in stops), len(text))]
