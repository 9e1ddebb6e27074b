"""Trainer: the short way from a Session and a loader to a trained model."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir.support.checks import real_number, type_name, whole_number
from ..ir.support.errors import InputError
from ..ir.support.progress import Bar, progress_bar
from .callbacks import EpochStats, MetricCallback, TrainHistory
from .data.loader import DataLoader
from .data.sources import FeedStore, source_for
from .distributed.agreement import describe_loader
from .loop import Loop, Steps, Watcher, check_callbacks
from .optim.optimizer import Optimizer, check_optimizer
from .session import Session, runner_of

log = logging.getLogger("gradkiln")


@dataclass(frozen=True)
class TrainConfig:
    """A given optimizer wins, with its own rate. With none the Session's stays, at `learning_rate` if given.

    `log_interval` is the number of steps between log lines, and 0 is silent. `data_input` and `label_input`
    name the inputs for a loader's unnamed data and labels.
    """

    optimizer: Optimizer | None = None
    learning_rate: float | None = None
    log_interval: int = 100
    data_input: str = "x"
    label_input: str = "labels"

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            check_optimizer(self.optimizer)
        if self.learning_rate is not None:
            real_number(self.learning_rate, "learning_rate")
        whole_number(self.log_interval, "log_interval")
        for field in ("data_input", "label_input"):
            if not isinstance(getattr(self, field), str):
                raise InputError(f"{field} must be an input's name, but got {getattr(self, field)!r}")


class _Reporter(Watcher):
    """A Trainer's progress bar or log lines."""

    def __init__(self, callbacks: Sequence[MetricCallback], bar: Bar, log_interval: int) -> None:
        super().__init__(callbacks)
        self._bar, self._log_interval = bar, log_interval
        self._all_finite = True
        self.finished: list[EpochStats] = []

    def steps_done(self, steps: Steps) -> None:
        super().steps_done(steps)
        if not self._log_interval:
            return
        epoch, first, losses, _ = steps
        if self._all_finite and (bad := steps.first_not_finite()) is not None:
            self._all_finite = False
            log.warning("the loss is %s at epoch %d, step %d", losses[bad], epoch, first + bad)
        if self._bar.visible:
            self._bar.show(len(losses), description=f"Epoch {epoch}", note=f"loss {losses[-1]:.4g}")
        else:
            for index in range(-first % self._log_interval, len(losses), self._log_interval):
                log.info("epoch %d, step %d: loss %.6g", epoch, first + index, losses[index])

    def epoch_done(self, stats: EpochStats) -> None:
        self.finished.append(stats)
        if self._bar.visible:
            self._bar.print(f"epoch {stats.epoch}: average loss {stats.avg_loss:.6g}")
        elif self._log_interval:
            log.info("epoch %d: average loss %.6g over %d steps", *stats)
        super().epoch_done(stats)


class Trainer:
    def __init__(
        self, session: Session, config: TrainConfig | None = None, callbacks: Iterable[MetricCallback] = ()
    ) -> None:
        if not isinstance(session, Session):
            raise InputError(f"a Trainer needs a Session, but got {type(session).__name__}")
        if not isinstance(config, TrainConfig | None):
            raise InputError(f"a Trainer's config is a TrainConfig, but got {type(config).__name__}")
        self._session, self._config = session, config or TrainConfig()
        self._callbacks = check_callbacks(callbacks)
        self._store = FeedStore()
        self._runner = runner_of(session)
        self._runner.stores.add(self._store)
        self._token = object()
        self._configure()

    def _configure(self) -> None:
        """Once, so that a rate set between epochs stands; again if another Trainer has had the Session."""
        self._runner.trainable("a Trainer")
        if self._runner.configured_by is not self._token:
            if self._config.optimizer is not None:
                self._session.set_optimizer(self._config.optimizer)
            elif self._config.learning_rate is not None:
                self._session.set_learning_rate(self._config.learning_rate)
            self._runner.configured_by = self._token

    def train(self, loader: DataLoader, epochs: int) -> TrainHistory:
        """Runs the epochs numbered 0 to `epochs` - 1."""
        return TrainHistory(self._run(loader, range(whole_number(epochs, "epochs"))))

    def train_epoch(self, loader: DataLoader, epoch: int) -> EpochStats:
        """Runs one epoch, whose number decides its order."""
        return self._run(loader, [whole_number(epoch, "epoch")])[0]

    def _run(self, loader: DataLoader, epochs: Sequence[int]) -> list[EpochStats]:
        if not isinstance(loader, DataLoader):
            raise InputError(f"training needs a gk.DataLoader, but got {type_name(loader)}")
        self._configure()
        if not epochs:
            return []
        with self._runner.engine().looping():
            config, ranks = self._config, self._runner.engine().state.ranks
            ranks.agree(
                "starting a Trainer", lambda: describe_loader(loader, "training") | {"epochs": epochs}
            )
            self._runner.engine().align()
            log_interval = config.log_interval if ranks.leads else 0
            source = source_for(self._session, loader, config.data_input, config.label_input, self._store)
            with progress_bar("Training", len(epochs) * len(loader), log_interval > 0) as bar:
                watcher = _Reporter(self._callbacks, bar, log_interval)
                Loop(self._session, source, watcher).run(epochs)
        return watcher.finished

    def session(self) -> Session:
        return self._session

    def into_session(self) -> Session:
        """The Session, once the data that this Trainer keeps on the device is freed."""
        self._store.clear()
        return self._session
