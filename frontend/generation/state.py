"""What generation keeps on the device from step to step. Modules store these names."""

from collections.abc import Sequence

from ...ir.types import TensorType
from ..graph import Graph
from ..tensor import Tensor

TOKENS = "tokens"  # int32 [capacity, batch]
POSITION = "position"  # int32: of the token to read next
FOLLOWING = "following"  # int32: of the token that the scores are for
LENGTHS = "lengths"  # int32 [batch]: of the prompts
SCORES = "scores"  # float32 [batch, vocabulary]
SEEN = "seen"  # int32 [batch, vocabulary]: 1 for the tokens of each text
BANS = "bans"  # int32 [vocabulary]: how many new tokens must come before each
SIZES = "sizes"  # int32: the true sizes of an encoder's inputs
SPARE = "spare"  # a word that nothing reads
# A word each. The seed is an int32, and the others are float32.
SEED, TEMPERATURE, TOP_K, TOP_P, PENALTY = "seed", "temperature", "top_k", "top_p", "penalty"

PREFIX = "generation/"


def fixed_state(batch: int, capacity: int, vocabulary: int) -> dict[str, int]:
    """The bytes of all but the caches, the sizes, and what an encoder gives."""
    words = dict.fromkeys((POSITION, FOLLOWING, SPARE, SEED, TEMPERATURE, TOP_K, TOP_P, PENALTY), 1)
    words |= {TOKENS: capacity * batch, LENGTHS: batch, BANS: vocabulary}
    words |= dict.fromkeys((SCORES, SEEN), batch * vocabulary)
    return {name: 4 * count for name, count in words.items()}


def kept(g: Graph, name: str, shape: Sequence[int] = (), dtype: str = "float32") -> Tensor:
    """A parameter of any dtype. It may be only the start of the memory that has its name."""
    return g._node("parameter", (), TensorType(tuple(shape), dtype), name=PREFIX + name)


def finished(g: Graph, **outputs: Tensor) -> Graph:
    """Each output is named for the state that it is written to, which the graph must not read."""
    g._operator, g._scope = "", ()
    g.set_outputs(outputs)
    return g
