"""Learner: a model with its optimizer and schedule, for whole fits and for loops of the user's own."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.devices import name_of
from ...frontend.graph import Graph
from ...ir.support.checks import whole_number
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ...ir.types import ceil_div
from ..build.sessions import build_engine
from ..checkpoint import contents
from ..data.loader import sampler_of, with_sampler
from ..data.sources import FeedStore, source_for
from ..distributed import job, shards
from ..distributed.agreement import describe_loader
from ..engine.gradients import Gradients, GradientStore
from ..metrics.meter import Meter
from ..metrics.metric import AnyMetric, LearningRateMetric, LossMetric, ThroughputMetric, check_metrics
from ..optim.optimizer import Optimizer, check_optimizer
from ..optim.schedules import Schedule
from ..session import Session, engine_of, runner_of
from . import records, schedule_text
from .config import TrainingConfig, keywords_of, optimizer_of
from .fit import Fit, settled_goal
from .folder.digests import TRAINING, VALIDATION
from .folder.resume import NO_SPLIT, describe, describe_updates
from .given_data import as_batch, as_loader
from .history import EpochRecord, Goal
from .records import OptimizerRecord, SchedulerRecord
from .settings import Settings
from .validation import Validation, validation_meter


class TrainOutput(NamedTuple):
    """`grads` stays on the device; looking a name up in it makes a copy on the host."""

    loss: float
    outputs: list[np.ndarray]
    grads: Gradients


class Learner:
    """The keywords are those of `build_session`, where `share` may also be a Learner, and these:

    cache        a file that keeps the compiled plans, as in `build_session_cached`
    loss_scale   where fp16's scale starts, or the fixed scale of another precision
    data_input   the input for unnamed data; "x" by default
    label_input  the input for unnamed labels; "labels" by default
    """

    def __init__(
        self, graph: Graph, optimizer: Optimizer, scheduler: Schedule | None = None, **keywords: Any
    ) -> None:
        names = {key: keywords.pop(key) for key in ("data_input", "label_input") if key in keywords}
        if not all(isinstance(name, str) for name in names.values()):
            raise InputError(f"data_input and label_input are inputs' names, but got {names}")
        self._settings = Settings(**names)
        self._keywords = {key: value for key, value in keywords.items() if key != "share"}
        cache, loss_scale = keywords.pop("cache", None), keywords.pop("loss_scale", None)
        path = None if cache is None else as_path(cache).absolute()
        if isinstance(keywords.get("share"), Learner):
            keywords["share"] = keywords["share"].session()
        options: Any = keywords | {"optimizer": check_optimizer(optimizer)}
        engine = build_engine(graph, options, True, path, loss_scale, job.current())
        self._session, self._optimizer = Session(engine, keywords.get("share")), optimizer
        self._runner = runner_of(self._session)
        if scheduler is not None:
            self._session.set_schedule(scheduler)
        # A configured schedule that is as long as the fit, which only the data can tell.
        self._spanning: str | None = None
        self._store, self._device_state = FeedStore(), _DeviceState()
        self._runner.stores.update((self._store, self._device_state))
        self._history: list[EpochRecord] = []
        self._summary = ""
        # Of `describe_updates`: what the user set last, and what the last fit's callbacks and restores left.
        self._asked: dict[str, str] = {}
        self._left: dict[str, str] = {}

    @staticmethod
    def from_config(
        graph: Graph,
        config: TrainingConfig,
        metrics: Iterable[AnyMetric] = (),
        artifact_dir: PathLike | None = None,
        **keywords: Any,
    ) -> "Learner":
        """With an `artifact_dir`, `fit` writes logs and checkpoints there, and resumes from them."""
        if not isinstance(config, TrainingConfig):
            raise InputError(f"from_config needs a TrainingConfig, but got {type(config).__name__}")
        decided = keywords_of(config)
        if twice := sorted(decided.keys() & keywords.keys() | {"optimizer", "scheduler"} & keywords.keys()):
            raise InputError(f"the config already decides {', '.join(twice)}, so it cannot be a keyword too")
        text = config.scheduler if isinstance(config.scheduler, str) else None
        spanning = text if text and schedule_text.spans_the_fit(text) else None
        scheduler: Any = (
            config.scheduler if text is None else schedule_text.parse(text, schedule_text.ANY_LENGTH)
        )
        learner = Learner(graph, optimizer_of(config), scheduler, **decided, **keywords)
        learner._spanning = spanning
        given = check_metrics(metrics) if config.track_metrics else ()
        always = (LearningRateMetric(), ThroughputMetric()) if config.track_metrics else ()
        configure(
            learner,
            folder=None if artifact_dir is None else as_path(artifact_dir),
            keep=2,
            epochs=config.epochs,
            train_metrics=check_metrics([*given, *always]),
            valid_metrics=tuple(metric for metric in given if metric not in always),
            goal=Goal(patience=config.early_stopping_patience),
            log_interval=config.log_interval,
            validation_split=config.validation_split,
            batch_size=config.batch_size,
        )
        return learner

    def _meters(self) -> tuple[Meter, Meter]:
        """Kept, since plans are bound for them. The training loss needs none: the loop has every step's."""
        engine, held = self._runner.engine(), self._device_state
        if held.meters is None:
            train = check_metrics([LossMetric(), *self._settings.train_metrics])[1:]
            held.meters = Meter(engine, train), validation_meter(self._session, self._settings.valid_metrics)
        return held.meters

    def fit(
        self, train: Any, valid: Any = None, *, epochs: int | None = None, new_data: bool = False
    ) -> Session:
        """Trains on a DataLoader, and returns the Session. A Learner from a config also takes arrays.

        `new_data` lets it go on in a folder whose fit had other data.
        """
        with self._runner.engine().looping():
            return self._fit(train, valid, epochs, new_data)

    def _fit(self, train: Any, valid: Any, epochs: int | None, new_data: bool) -> Session:
        session, settings = self._session, self._settings
        seed = self._keywords.get("seed", 0)
        train = as_loader(train, settings, True, seed)
        valid = None if valid is None else as_loader(valid, settings, False, seed)
        split = NO_SPLIT
        if valid is None and settings.validation_split:
            split = f"{settings.validation_split} of {train.num_samples} by seed {sampler_of(train).seed}"
            train, valid = [
                with_sampler(train, part) for part in sampler_of(train).split(settings.validation_split)
            ]
        meter, valid_meter = self._meters()
        settings = dataclasses.replace(
            settings,
            epochs=settings.epochs if epochs is None else whole_number(epochs, "epochs"),
            new_data=bool(new_data),
            goal=settled_goal(settings.goal, meter, None if valid is None else valid_meter),
        )
        names = settings.data_input, settings.label_input
        engine = engine_of(session)
        engine.state.ranks.agree(
            "starting a fit",
            lambda: (
                describe_loader(train, "training")
                | describe_loader(valid, "validation")
                | settings.shared()
                | {"validation split": split, "the configured schedule": self._spanning}
            ),
        )
        engine.align()
        validation = None if valid is None else Validation(session, valid, valid_meter, *names)
        engine.meter = meter
        self._asked.update(sorted(describe_updates(engine.state).items() - self._left.items()))
        try:
            source = source_for(session, train, *names, self._store)
            if self._spanning:
                updates = settings.epochs * ceil_div(len(train), engine.state.counters.group)
                session.set_schedule(schedule_text.parse(self._spanning, max(updates, 1)), step=0)
            fit = Fit(session, settings, meter, validation, describe(session, train, split) | self._asked)
            with fit.kept.holding_folder():
                fit.resume({TRAINING: train} | ({VALIDATION: valid} if valid and split == NO_SPLIT else {}))
                self._history = fit.place.history
                fit.run(source)
        except BaseException:
            # They may hold the sums of steps that were never reported.
            self._device_state.meters = None
            raise
        finally:
            engine.meter, self._left = None, describe_updates(engine.state)
        self._summary = fit.summary()
        if settings.summary and engine.state.ranks.leads:
            print(self._summary)
        return session

    def history(self) -> list[EpochRecord]:
        """The epochs of the last fit, those before a resume included."""
        return list(self._history)

    def summary(self) -> str:
        """The closing summary of the last fit that finished."""
        return self._summary

    def session(self) -> Session:
        return self._session

    def step(self, batch: Any = None) -> None:
        """Queues one fused step, which advances the schedule."""
        self._check_schedule()
        self._session.step(as_batch(batch, self._settings))

    def _check_schedule(self) -> None:
        if self._spanning and not self._history:
            raise InputError(
                f"the schedule {self._spanning!r} gets its length from fit; here, give it steps="
            )

    def train_step(self, batch: Any = None) -> TrainOutput:
        """Forward and backward, with no update. The gradients stay valid for as long as they are held."""
        with self._runner.lock:
            self._session.backward(as_batch(batch, self._settings))
            engine = self._runner.engine()
            grads = self._gradient_store().keep()
            outputs = engine.read_all([engine.outputs[index] for index in engine.all_outputs])
        return TrainOutput(float(outputs[engine.loss or 0].item()), outputs, grads)

    def _gradient_store(self) -> GradientStore:
        engine, held = self._runner.engine(), self._device_state
        held.gradients = held.gradients or GradientStore(engine)
        return held.gradients

    def optimizer_step(self, grads: Mapping[str, Any]) -> None:
        """One update at `lr_current()`. The schedule moves only with `lr_step`."""
        self.optimizer_step_multi([grads])

    def optimizer_step_multi(self, grads: Sequence[Mapping[str, Any]]) -> None:
        """One update by the mean of several sets of gradients."""
        self._check_schedule()
        with self._runner.lock:
            self._gradient_store().apply(grads)

    def lr_step(self) -> None:
        with self._runner.lock:
            self._runner.engine().state.counters.set_position(self.scheduler_record().step + 1)

    def lr_current(self) -> float:
        """The rate of the next update."""
        return self._runner.engine().state.counters.rate()

    def grad_sharded(self) -> bool:
        """From now on, each rank keeps and updates only its shard of the optimizer's state.

        Returns whether there are several ranks to shard it over.
        """
        engine = self._runner.engine()
        state = engine.state
        if state.ranks.size > 1 and not state.schema.sharded:
            state.ranks.meet("sharding the optimizer")
            engine.bound.clear()
            self._store.clear()
            shards.shard(state)
        return state.schema.sharded

    def model(self) -> dict[str, np.ndarray]:
        with self._runner.lock:
            return {name: self._session.read_param(name) for name in self._session.param_names()}

    def load_model(self, model: Mapping[str, Any] | PathLike) -> None:
        """From what `model` returns, or from a safetensors file. The optimizer's state stays."""
        with self._runner.lock:
            records.load_weights(self._runner.engine(), model)

    def optim_record(self) -> OptimizerRecord:
        with self._runner.lock:
            return records.optimizer_record(self._runner.engine())

    def load_optim(self, record: OptimizerRecord) -> None:
        with self._runner.lock:
            records.load_optimizer(self._runner.engine(), record)

    def scheduler_record(self) -> SchedulerRecord:
        state = self._runner.engine().state
        state.counters.recount()
        return SchedulerRecord(state.counters.position)

    def load_scheduler(self, record: SchedulerRecord | int) -> None:
        step = record.step if isinstance(record, SchedulerRecord) else record
        state = self._runner.engine().state
        state.counters.set_position(step)
        state.counters.position_loaded = True

    def clone(self) -> "Learner":
        """An independent copy on the same device. It writes to no artifact folder."""
        return self.fork(name_of(self._runner.engine().device))

    def fork(self, device: str) -> "Learner":
        """As `clone`, on the given device."""
        engine = self._runner.engine()
        keywords = {key: value for key, value in self._keywords.items() if key != "cache"} | {
            "device": device
        }
        twin = Learner(engine.graph, self._optimizer, engine.state.counters.schedule, **keywords)
        twin._settings = dataclasses.replace(self._settings, folder=None, every=None)
        twin._spanning, twin._history = self._spanning, self.history()
        if engine.state.schema.sharded:
            twin.grad_sharded()
        with self._runner.lock:
            self._runner.engine()
            contents.restore(twin._runner.engine().state, contents.view(engine.state), "the Learner")
            for name in engine.set_by_name:
                twin._session.set_input(name, engine.read(engine.training.inputs[name]))
        return twin


def configure(learner: Learner, **changes: Any) -> None:
    learner._settings = dataclasses.replace(learner._settings, **changes)
    learner._device_state.clear()
    learner._meters()


@dataclasses.dataclass(eq=False)
class _DeviceState:
    """What holds device memory for a Learner, to be let go when its Session closes."""

    meters: tuple[Meter, Meter] | None = None
    gradients: GradientStore | None = None

    def clear(self) -> None:
        self.meters = self.gradients = None
