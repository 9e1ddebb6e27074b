"""What a LearnerBuilder or a TrainingConfig decides about a fit."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..metrics.metric import AnyMetric
from .history import Goal


@dataclass(frozen=True)
class Settings:
    """`keep` is the number of checkpoints kept, and None writes none. `every` adds some within epochs.

    `batch_size` is for data that comes without a loader.
    """

    folder: Path | None = None
    epochs: int = 1
    train_metrics: tuple[AnyMetric, ...] = ()
    valid_metrics: tuple[AnyMetric, ...] = ()
    goal: Goal = field(default_factory=Goal)
    keep: int | None = None
    every: int | None = None
    saves_frozen: bool = True
    callbacks: tuple[Any, ...] = ()
    log_interval: int = 10
    summary: bool = False
    validation_split: float | None = None
    batch_size: int | None = None
    data_input: str = "x"
    label_input: str = "labels"
    new_data: bool = False

    def shared(self) -> dict[str, object]:
        """Those that all the ranks of a fit must have in common."""
        return {
            "epochs": self.epochs,
            "training metrics": [metric.name for metric in self.train_metrics],
            "validation metrics": [metric.name for metric in self.valid_metrics],
            "early stopping": self.goal,
            "an artifact folder": self.folder is not None,
            "checkpoints": self.keep is not None,
            "steps between checkpoints": self.every,
            "new_data": self.new_data,
        }
