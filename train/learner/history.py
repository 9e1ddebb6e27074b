"""What a fit has measured so far, and when that says to stop."""

import math
from dataclasses import dataclass, field

from ...ir.support.checks import real_number, whole_number
from ...ir.support.errors import InputError

TRAIN, VALID = "train", "valid"


@dataclass
class EpochRecord:
    """`step` counts every step of the fit up to the epoch's end. `train` and `valid` go by metric name."""

    epoch: int
    step: int
    seconds: float
    train: dict[str, float]
    valid: dict[str, float] = field(default_factory=dict)

    def columns(self) -> dict[tuple[str, str], float]:
        """By split and metric."""
        splits = {TRAIN: self.train, VALID: self.valid}
        return {(split, name): value for split, values in splits.items() for name, value in values.items()}


@dataclass(frozen=True)
class Goal:
    """The metric that says which epoch is best. With a `patience`, it also stops the fit.

    The epochs before `first_epoch` were measured on other data, and do not count.
    """

    metric: str = "loss"
    mode: str | None = None
    patience: int | None = None
    min_delta: float = 0.0
    split: str | None = None
    first_epoch: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise InputError(f"early stopping takes a metric or its name, but got {self.metric!r}")
        if self.mode not in (None, "min", "max"):
            raise InputError(f"mode must be 'min' or 'max', but got {self.mode!r}")
        if self.split not in (None, TRAIN, VALID):
            raise InputError(f"split must be 'train' or 'valid', but got {self.split!r}")
        if self.patience is not None:
            whole_number(self.patience, "patience", 1)
        real_number(self.min_delta, "min_delta")

    def best(self, history: list[EpochRecord]) -> EpochRecord | None:
        """The last epoch to improve on the best before it. A NaN never does."""
        best, score = None, math.inf
        for record in history[self.first_epoch :]:
            value = self.value(record) * (-1 if self.mode == "max" else 1)
            if value < score - self.min_delta:
                best, score = record, value
        return best

    def value(self, record: EpochRecord) -> float:
        return record.columns().get((self.split or VALID, self.metric), math.nan)

    def says_stop(self, history: list[EpochRecord]) -> bool:
        """An epoch uses up no patience if its metric is NaN, or was not measured before a resume."""
        if self.patience is None:
            return False
        best = self.best(history)
        since = history[best.epoch + 1 if best else self.first_epoch :]
        return sum(not math.isnan(self.value(each)) for each in since) >= self.patience
