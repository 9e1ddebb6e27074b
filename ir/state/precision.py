"""A precision as the compiler sees it, and the slots that it adds to a Session's state."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..types import TensorType

# The type of the operands of contractions and attention.
OPERAND_TYPES = {"fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16"}

SCALE = "loss_scale:scale"  # float32 scalar
STREAK = "loss_scale:streak"  # int32 scalar: good steps since the scale last changed
SKIPPED = "loss_scale:skipped"  # int32 scalar: how many of the steps so far made no update

FIRST_SCALE = 2.0**12
SCALE_RANGE = 2.0**-24, 2.0**32
GROWTH_INTERVAL = 1000


def half_copy(name: str) -> str:
    """A parameter, rounded to the operands' type."""
    return f"half:{name}"


@dataclass(frozen=True)
class Precision:
    """name    a key of OPERAND_TYPES
    copied  the parameters that have a half copy
    scaled  whether gradients are computed from the loss times SCALE, and then divided by it
    """

    name: str = "fp32"
    copied: tuple[str, ...] = ()
    scaled: bool = False

    @property
    def dtype(self) -> str:
        return OPERAND_TYPES[self.name]

    @property
    def is_half(self) -> bool:
        return self.dtype != "float32"

    @property
    def adapts(self) -> bool:
        """Whether a step that overflows is skipped, and the scale follows the gradients."""
        return self.scaled and self.name == "fp16"

    def slots(self, parameters: Mapping[str, TensorType]) -> dict[str, TensorType]:
        found = {half_copy(name): TensorType(parameters[name].shape, self.dtype) for name in self.copied}
        if self.scaled:
            found[SCALE] = TensorType(())
        if self.adapts:
            found |= dict.fromkeys((STREAK, SKIPPED), TensorType((), "int32"))
        return found
