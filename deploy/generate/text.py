"""One text on the device, from its prompts to its last token. Nothing here imports the compiler."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...backends.runtime import Call, Device, Memory, bind
from ...frontend.generation import sampling, state
from ...ir.support.errors import InputError
from ...train.engine.arrays import word
from ...train.engine.replay import Replay
from ..module.bound import check_fault
from ..module.contents import FAULT
from ..module.generation import (
    ALWAYS,
    CHUNK,
    PROMPT,
    SHORT_REST,
    STEPS_BETWEEN_LOOKS,
    TOKEN,
    Choice,
    Layout,
    Stage,
    StagePlan,
    text_slot,
)


class BoundStages:
    """Stages on their memory. Each is asked of `plan_of` when it is first needed."""

    def __init__(
        self, device: Device, memory: Mapping[str, Memory], plan_of: Callable[[Stage], StagePlan]
    ) -> None:
        self.device, self.memory, self._plan_of = device, memory, plan_of
        self.plans: dict[Stage, StagePlan] = {}
        self._calls: dict[Stage, list[Call]] = {}
        self._replays: dict[tuple[Stage, ...], Replay] = {}

    def run(self, stages: tuple[Stage, ...], steps: int = 1) -> None:
        self.replay(stages).run(steps, stages[0].kind)

    def replay(self, stages: tuple[Stage, ...]) -> Replay:
        """They are recorded as one, so a step is one submission."""
        if stages not in self._replays:
            for stage in (each for each in stages if each not in self._calls):
                self.plans[stage] = self._plan_of(stage)
                self._calls[stage] = bind(self.device, self.plans[stage].plan, self.memory)
            self._replays[stages] = Replay(self.device, [x for stage in stages for x in self._calls[stage]])
        return self._replays[stages]

    def write(self, name: str, values: object, dtype: str = "<i4") -> None:
        self.device.write(self.memory[text_slot(name)], np.ascontiguousarray(values, dtype).reshape(-1))

    def read_later(self, name: str, words: int) -> Callable[[], np.ndarray]:
        """The bytes of its start."""
        memory = self.memory[text_slot(name)]
        return self.device.read_later(Memory(memory.handle, 4 * words, memory))

    def check_faults(self, stage: Stage) -> None:
        """Waits for the device, if the stage can meet any."""
        if faults := self.plans[stage].faults:
            check_fault(self.device, self.memory[FAULT], faults)


class Request(NamedTuple):
    prompts: Sequence[np.ndarray]
    new_tokens: int
    choice: Choice
    seed: int

    def after(self, written: Sequence[int]) -> "Request":
        """For the rest of its one text."""
        count, (prompt,) = len(written), self.prompts
        bans = tuple((id, n if n == ALWAYS else max(n - count, 0)) for id, n in self.choice.bans)
        longer = np.concatenate([prompt, np.array(written, int)])
        return Request([longer], self.new_tokens - count, self.choice._replace(bans=bans), self.seed)


class Text:
    """Making one reads the prompts. All rows stand at one position, so a longer prompt is still being read
    while others go on.
    """

    def __init__(self, bound: BoundStages, layout: Layout, request: Request) -> None:
        self._bound, self._layout, self._request = bound, layout, request
        self.written: list[list[int]] = [[] for _ in request.prompts]
        self.is_finished = False
        lengths = np.resize([len(each) for each in request.prompts], layout.batch)
        self._last = int(lengths.max()) + request.new_tokens - 1
        # Spare rows and places are computed too, so they repeat tokens that the model has to read anyway.
        rows = [np.resize(ids, min(self._last + CHUNK, layout.capacity)) for ids in request.prompts]
        bound.write(state.TOKENS, np.resize(rows, (layout.batch, len(rows[0]))).T)
        bound.write(state.LENGTHS, lengths)
        self._choosers = tuple(map(Stage, self._set_choice()))
        self._position = self._read(int(lengths.min()) - 1)

    def _set_choice(self) -> list[str]:
        """Gives the kinds of stage that follow each token's."""
        bound, layout, (prompts, _, choice, seed) = self._bound, self._layout, self._request
        kinds = []
        if choice.penalty != 1 or choice.bans:
            seen, bans = (
                np.zeros((layout.batch, layout.vocabulary), "<i4"),
                np.zeros(layout.vocabulary, "<i4"),
            )
            for row, ids in enumerate(prompts):
                seen[row, ids] = 1
            for id, count in choice.bans:
                bans[id] = count
            bound.write(state.SEEN, seen)
            bound.write(state.BANS, bans)
            bound.write(state.PENALTY, choice.penalty, "<f4")
            kinds.append(sampling.PENALIZE)
        if not choice.temperature:
            return [*kinds, sampling.LIKELIEST]
        bound.write(state.SEED, word(seed))
        bound.write(state.TEMPERATURE, choice.temperature, "<f4")
        bound.write(state.TOP_K, choice.top_k, "<f4")
        bound.write(state.TOP_P, choice.top_p, "<f4")
        kinds += [sampling.TOP_K] * (0 < choice.top_k < layout.vocabulary) + [sampling.TOP_P] * (
            choice.top_p < 1
        )
        return [*kinds, sampling.DRAW]

    def _read(self, count: int) -> int:
        """Fills the caches for the first `count` tokens, or nearly all. Gives the position reached."""
        bound, chunks = self._bound, (count + CHUNK - 1 - SHORT_REST) // CHUNK
        reached = min(count, chunks * CHUNK)
        bound.write(state.POSITION, 0)
        if chunks:
            stage = self._layout.stage_for(PROMPT, reached)
            bound.run((stage,), chunks)
            bound.check_faults(stage)
            bound.write(state.POSITION, reached)
        return reached

    def advance(self, eagerly: bool) -> None:
        """Takes some steps and looks at the tokens: after one if `eagerly`, or else as late as it may."""
        bound, batch, (prompts, count, choice, _) = self._bound, self._layout.batch, self._request
        stage = self._layout.stage_for(TOKEN, self._position + 1)
        steps = min(self._last, stage.length) - self._position
        if eagerly or choice.stop:
            steps = min(steps, 1 if eagerly or bound.device.spec.is_processor else STEPS_BETWEEN_LOOKS)
        bound.run((stage, *self._choosers), steps)
        self._position += steps
        read = bound.read_later(state.TOKENS, (self._position + 1) * batch)
        bound.check_faults(stage)
        tokens, ended = read().view("<i4")[: (self._position + 1) * batch].reshape(-1, batch), []
        for row, (prompt, text) in enumerate(zip(prompts, self.written, strict=True)):
            fresh = tokens[len(prompt) + len(text) : len(prompt) + count, row].tolist()
            end = next((n for n, token in enumerate(fresh) if token in choice.stop), len(fresh))
            if sampling.NO_TOKEN in fresh[:end]:
                raise InputError("the model's logits are not finite: check its weights and its precision")
            text += fresh[:end]
            ended.append(end < len(fresh) or len(text) == count)
        self.is_finished = all(ended)

    def scores(self) -> np.ndarray:
        """Those that the last token was chosen from: the logits, after any penalty and filter."""
        batch, _, vocabulary = self._layout[:3]
        raw = self._bound.read_later(state.SCORES, batch * vocabulary)()
        return raw.view("<f4")[: batch * vocabulary].reshape(batch, vocabulary)

    def last_calls(self) -> list[Call]:
        """Those of the last step."""
        return self._bound.replay((self._layout.stage_for(TOKEN, self._position), *self._choosers)).calls
