"""What it takes to generate text with no graph at hand, as plain data."""

from collections.abc import Sequence
from typing import NamedTuple

from ...frontend.generation.sampling import CHOOSERS
from ...frontend.generation.state import SIZES, fixed_state
from ...ir.plan import ExecutionPlan

# The kinds of stage, besides the choosers. An encoder's plan is a module's one variant.
PROMPT, TOKEN = "prompt", "token"
# A prompt is read so many tokens at a time, except for a rest so short that single steps are quicker.
# The prompt plans that modules store take this many.
CHUNK, SHORT_REST = 32, 4
# Each look for a stop token waits for a GPU.
STEPS_BETWEEN_LOOKS = 8
# Of a token that may never be chosen.
ALWAYS = 2**31 - 1


def text_slot(name: str) -> str:
    return f"text:{name}"


class Stage(NamedTuple):
    """A prompt or token stage serves texts of up to `length` tokens."""

    kind: str
    length: int = 0


class StagePlan(NamedTuple):
    """`faults` has the message of each fault code, from 1."""

    plan: ExecutionPlan
    faults: tuple[str, ...]


class Choice(NamedTuple):
    """How tokens are chosen. A `top_k` of 0 is no filter.

    `bans` has tokens, each with the number of new tokens that must come before it.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    penalty: float = 1.0
    stop: tuple[int, ...] = ()
    bans: tuple[tuple[int, int], ...] = ()


class Layout(NamedTuple):
    """state  the bytes of each piece of memory that the stages share, by name
    rows   for each of an encoder's inputs, the axis that has a row for each prompt, if one does
    """

    batch: int
    capacity: int
    vocabulary: int
    stages: tuple[Stage, ...]
    state: dict[str, int]
    rows: dict[str, int | None]
    defaults: Choice

    def stage_for(self, kind: str, tokens: int) -> Stage:
        """The shortest that holds them."""
        return min(each for each in self.stages if each.kind == kind and each.length >= tokens)

    def is_whole(self, inputs: Sequence[str | None]) -> bool:
        """Whether all that a text may need is there, as in a file that is not damaged."""
        state = fixed_state(self.batch, self.capacity, self.vocabulary) | {SIZES: 4}
        stages = [Stage(PROMPT, self.capacity), Stage(TOKEN, self.capacity), *map(Stage, CHOOSERS)]
        tokens = [*self.defaults.stop, *(token for token, _ in self.defaults.bans)]
        return (
            all(self.state.get(name, 0) >= nbytes for name, nbytes in state.items())
            and set(stages) <= set(self.stages)
            and max(tokens, default=0) < self.vocabulary
            and set(self.rows) == set(inputs)
        )


class Generation(NamedTuple):
    layout: Layout
    plans: dict[Stage, StagePlan]
