"""A precision as the compiler sees it, and the slots that it adds to a Session's state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..dtypes import DTYPES, is_half
from ..types import TensorType


class PrecisionFacts(NamedTuple):
    """format     what the operands of contractions and attention are rounded to
    dtype      the type that they then have
    tolerance  of a check. One value that rounds the other way changes how later ones do, until all differ.
    overflows  whether gradients leave the format's range, unless a loss scale follows them
    """

    format: str
    dtype: str
    tolerance: float
    overflows: bool = False


PRECISIONS = {
    "fp32": PrecisionFacts("float32", "float32", 1e-4),
    "tf32": PrecisionFacts("tf32", "float32", 5e-3),
    "bf16": PrecisionFacts("bfloat16", "bfloat16", 4e-2),
    "fp16": PrecisionFacts("float16", "float16", 5e-3, overflows=True),
}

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
    """name    a key of PRECISIONS
    copied  the parameters that have a half copy
    scaled  whether gradients are computed from the loss times SCALE, and then divided by it
    stored  the frozen parameters that are not held as float32, each with its storage. They have no copy
    """

    name: str = "fp32"
    copied: tuple[str, ...] = ()
    scaled: bool = False
    stored: tuple[tuple[str, str], ...] = ()

    @property
    def dtype(self) -> str:
        return PRECISIONS[self.name].dtype

    @property
    def is_half(self) -> bool:
        return is_half(self.dtype)

    @property
    def epsilon(self) -> float:
        """The gap above one among the operands of products."""
        return DTYPES[PRECISIONS[self.name].format].epsilon

    @property
    def adapts(self) -> bool:
        """Whether a step that overflows is skipped, and the scale follows the gradients."""
        return self.scaled and PRECISIONS[self.name].overflows

    def slots(self, parameters: Mapping[str, TensorType]) -> dict[str, TensorType]:
        found = {half_copy(name): TensorType(parameters[name].shape, self.dtype) for name in self.copied}
        if self.scaled:
            found[SCALE] = TensorType(())
        if self.adapts:
            found |= dict.fromkeys((STREAK, SKIPPED), TensorType((), "int32"))
        return found
