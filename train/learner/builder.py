"""LearnerBuilder: a fit's metrics, checkpoints and stopping rule, one call each."""

from collections.abc import Iterable
from typing import Any

from ...frontend.graph import Graph
from ...ir.support.checks import check_flag, listed, one_or_several, real_number, whole_number
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ..callbacks import MetricCallback
from ..distributed.relaunch import own_device
from ..loop import check_callbacks
from ..metrics.metric import AnyMetric, check_metrics
from ..optim.optimizer import Optimizer
from ..optim.schedules import Schedule
from .history import Goal
from .learner import Learner, configure


class LearnerBuilder:
    """Each method returns the builder. With no `artifact_dir`, the Learner writes no files."""

    def __init__(self, artifact_dir: PathLike | None = None) -> None:
        self._settings: dict[str, Any] = {"folder": None if artifact_dir is None else as_path(artifact_dir)}
        self._devices: list[str] = []

    def _set(self, **settings: Any) -> "LearnerBuilder":
        self._settings |= settings
        return self

    def metric_train_numeric(self, metric: AnyMetric) -> "LearnerBuilder":
        return self._set(train_metrics=check_metrics([*self._settings.get("train_metrics", ()), metric]))

    def metric_valid_numeric(self, metric: AnyMetric) -> "LearnerBuilder":
        return self._set(valid_metrics=check_metrics([*self._settings.get("valid_metrics", ()), metric]))

    def with_file_checkpointer(
        self, keep: int = 2, every: int | None = None, *, frozen: bool = True
    ) -> "LearnerBuilder":
        """Saves after each epoch, and once `every` steps have passed. `fit` resumes from the latest.

        `frozen=False` leaves the frozen weights out of these checkpoints, as `save_checkpoint` does.
        """
        if self._settings["folder"] is None:
            raise InputError("checkpoints need a folder: pass one to LearnerBuilder")
        every = None if every is None else whole_number(every, "every", 1)
        return self._set(
            keep=whole_number(keep, "keep", 1), every=every, saves_frozen=check_flag(frozen, "frozen")
        )

    def devices(self, devices: Iterable[str]) -> "LearnerBuilder":
        """With several, `build` starts the program again, once for each, unless it is already among ranks."""
        names = list(one_or_several(devices))
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"devices() takes one or more names, such as 'cuda:0', but got {devices!r}")
        self._devices = names
        return self

    def early_stopping(
        self,
        metric: str | AnyMetric = "loss",
        mode: str | None = None,
        patience: int = 5,
        min_delta: float = 0.0,
        split: str | None = None,
    ) -> "LearnerBuilder":
        """Stops after `patience` epochs that do not beat the best by `min_delta`, and restores the best.

        It watches validation if there is any. `mode` is "min" or "max"; by default the metric's, or "min".
        """
        name: Any = getattr(metric, "name", metric)
        return self._set(goal=Goal(name, mode, whole_number(patience, "patience", 1), min_delta, split))

    def num_epochs(self, epochs: int) -> "LearnerBuilder":
        return self._set(epochs=whole_number(epochs, "epochs"))

    def validation_split(self, share: float) -> "LearnerBuilder":
        """Holds out this share of the training data, unless `fit` is given validation data."""
        return self._set(validation_split=real_number(share, "validation_split", below=1))

    def log_interval(self, steps: int) -> "LearnerBuilder":
        """The steps between logged losses. 0 is silent."""
        return self._set(log_interval=whole_number(steps, "log_interval"))

    def callback(self, callback: MetricCallback) -> "LearnerBuilder":
        return self._set(callbacks=check_callbacks([*self._settings.get("callbacks", ()), callback]))

    def summary(self) -> "LearnerBuilder":
        """Prints the closing summary."""
        return self._set(summary=True)

    def build(
        self, graph: Graph, optimizer: Optimizer, scheduler: Schedule | None = None, **keywords: Any
    ) -> Learner:
        """The keywords are Learner's."""
        if self._devices:
            if any(name != keywords.get("device", name) for name in self._devices):
                raise InputError(
                    f"devices() names {listed(self._devices)}, but device= names {keywords['device']!r}"
                )
            keywords["device"] = own_device(self._devices)
        learner = Learner(graph, optimizer, scheduler, **keywords)
        configure(learner, **self._settings)
        return learner
