"""Turning a loader's epoch into queued steps."""

import contextlib
import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from ...frontend.analysis import fault_info
from ...ir.dtypes import is_integer
from ...ir.types import TensorType, ceil_div
from ..build.compiler import STEP
from ..distributed.agreement import agree_on_data
from ..engine import trace
from ..engine.arrays import check_values, is_read_only, to_storage
from ..engine.binding import BoundPlan
from ..engine.engine import Engine
from ..engine.feed import Feed, rows_that_fit
from ..engine.named_memory import check_present
from ..session import Session, engine_of, runner_of
from .loader import Batch, DataLoader, DatasetLoader, made_ahead, sampler_of
from .loader_inputs import all_batches_fixed, any_batch_fixed, arrays_for, batch_types
from .one_length import marked_exact

# Steps are queued in runs of about this many dispatches, and the loop looks at losses between runs.
RUN_DISPATCHES = 1024
LONGEST_RUN = 256

_RESIDENT_SHARE = 0.5
_CHUNK_SHARE = 0.25
_CHUNK_BYTES = 1 << 25
_CHECK_ELEMENTS = 1 << 22


class Queued(NamedTuple):
    """A run of steps, each over `batch` samples and of `dispatches` launches."""

    steps: int
    batch: int
    dispatches: int


Epoch = Generator[Queued, None, None]
# Asked before each run for the most steps that it may have.
Limit = Callable[[], int]


class BatchSource:
    """A batcher's batches, uploaded one step at a time."""

    def __init__(self, session: Session, loader: DatasetLoader) -> None:
        self._runner, self.loader = runner_of(session), loader
        engine = engine_of(session)
        needed = engine.needed(STEP, engine.all_outputs)
        sampler_of(loader).fit_graph(all_batches_fixed(engine, needed))

    def epoch(self, number: int, done: int, limit: Limit) -> Epoch:
        left, rows = self.loader.num_samples - done, sampler_of(self.loader).batch_rows
        rest = rows(number, done) if done else None
        batches = marked_exact(self._runner.engine(), self.loader, rows(number), rest)
        for batch, exact in trace.each("wait for data", batches):
            engine, padding = self._runner.engine(), self.loader.padding
            padded = padding.for_graph(engine, batch, True, engine.meter) if padding else batch
            plan = self._runner.launch(engine, STEP, padded, exact=exact).plan
            yield Queued(1, min(left, self.loader.batch_size), len(plan.dispatches))
            left -= self.loader.batch_size


class FeedStore:
    """Keeps a Feed, with its recordings, from one call of the loop to the next.

    `purpose` is the sample types, sample count and batch size that it was made for. `arrays` are those that
    it was last given, if they are read-only.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.feed: Feed | None = None
        self.purpose: tuple[dict[str, TensorType], int, int] | None = None
        self.arrays: Batch = {}

    def holds(self, arrays: Batch) -> bool:
        return arrays.keys() == self.arrays.keys() and all(
            arrays[name] is self.arrays[name] for name in arrays
        )


class ArraySource:
    """Arrays kept on the device if they fit, and otherwise sent ahead in chunks of whole batches."""

    def __init__(
        self, session: Session, loader: DataLoader, data_input: str, label_input: str, store: FeedStore
    ) -> None:
        self._runner, self.loader, self._sampler = runner_of(session), loader, sampler_of(loader)
        engine = engine_of(session)
        self._arrays = arrays_for(
            engine, loader, data_input, label_input, engine.needed(STEP, engine.all_outputs)
        )
        self._sampler.fit_graph(any_batch_fixed(engine, self._arrays))
        batch, count = loader.batch_size, loader.num_samples
        batches = {min(batch, count), batch if self._sampler.drops else count % batch or batch}
        self._fed = {size: batch_types(engine, self._arrays, size) for size in batches}
        full = self._fed[max(batches)]
        self._samples = {
            name: TensorType((math.prod(array.shape[1:]),), full[name].dtype)
            for name, array in self._arrays.items()
        }
        # The step takes its memory before the data is offered what is left.
        with self._runner.lock:
            self._prepare(engine, self._types(engine, full))

        read_only = all(map(is_read_only, self._arrays.values()))
        if not (read_only and store.holds(self._arrays)):
            store.arrays = {}
        self._check_values(engine)
        if store.feed is None or store.purpose != (self._samples, self._sampler.stored, batch):
            store.clear()
            store.feed = Feed(engine, self._samples, self._rows(engine), batch)
            store.purpose = self._samples, self._sampler.stored, batch
        self._feed = store.feed
        if self._feed.rows < self._sampler.stored:
            self._feed.set_order(np.arange(self._feed.rows))
        elif not store.arrays:
            self._feed.upload(self._arrays)
        store.arrays = self._arrays if read_only else {}

    def _rows(self, engine: Engine) -> int:
        count, batch = self._sampler.stored, self.loader.batch_size
        if count <= max(batch, rows_that_fit(engine, self._samples, _RESIDENT_SHARE)):
            return count
        wanted = _CHUNK_BYTES // sum(type.nbytes for type in self._samples.values())
        batches = max(1, min(wanted, rows_that_fit(engine, self._samples, _CHUNK_SHARE)) // batch)
        # A power of two, so that a little more or less free memory does not call for another plan.
        return batch << batches.bit_length() - 1

    def _check_values(self, engine: Engine) -> None:
        entries = [
            engine.entry(STEP, engine.all_outputs, self._types(engine, fed), exact=True)
            for fed in self._fed.values()
        ]
        held = {name: words for name, words in engine.training.ids.items() if name not in self._arrays}
        for entry in entries:
            engine.checker.recheck(entry.sizes, held, {})
        for name, type in self._samples.items():
            if type.dtype == "float32":
                continue
            array, piece = self._arrays[name], max(1, _CHECK_ELEMENTS // type.size)
            for start in range(0, len(array), piece):
                check_values(array[start : start + piece], type.dtype, f"input {name!r}")
                for entry in entries if is_integer(type.dtype) else ():
                    fault_info.check_ids(engine.graph, name, array[start : start + piece], dict(entry.sizes))

    @staticmethod
    def _types(engine: Engine, fed: dict[str, TensorType]) -> dict[str, TensorType]:
        types = engine.named_types() | fed
        remedy = "the loader does not supply it, so add it to the loader's data or call set_input"
        check_present(engine.needed(STEP, engine.all_outputs), types, remedy)
        return types

    @staticmethod
    def _prepare(engine: Engine, types: dict[str, TensorType]) -> BoundPlan:
        """The samples of arrays all have one size."""
        return engine.prepare(STEP, engine.all_outputs, types, engine.training, exact=True)

    def compile(self) -> None:
        """The plans that an epoch would otherwise stop for, such as that of its short last batch."""
        with self._runner.lock:
            engine = self._runner.engine()
            for size in sorted(self._fed, reverse=True):
                types = self._types(engine, self._fed[size])
                self._feed.replay(engine, self._prepare(engine, types), types)

    def epoch(self, number: int, done: int, limit: Limit) -> Epoch:
        """Its steps once `done` samples have been visited."""
        order, rows = self._sampler.order(number, done), self._feed.rows
        if rows >= self._sampler.stored:
            self._feed.set_order(order)
            yield from self._steps(len(order), limit)
            return

        def gather(start: int) -> tuple[int, Batch]:
            picked = order[start : start + rows]
            return len(picked), {
                name: to_storage(self._arrays[name][picked], type.dtype)
                for name, type in self._samples.items()
            }

        with contextlib.closing(made_ahead(gather, range(0, len(order), rows), 1)) as chunks:
            for count, chunk in trace.each("wait for data", chunks):
                self._feed.upload(chunk)
                yield from self._steps(count, limit)

    def _steps(self, samples: int, limit: Limit) -> Epoch:
        """Steps over the first `samples` of the feed's order."""
        batch, position = self._feed.batch, 0
        while position < ceil_div(samples, batch):
            # Looked up for each run, because a callback may have done anything with the Session in between.
            with self._runner.lock:
                engine = self._runner.engine()
                size = min(batch, samples - position * batch)
                if size not in self._fed:
                    self._fed[size] = batch_types(engine, self._arrays, size)
                types = self._types(engine, self._fed[size])
                bound = self._prepare(engine, types)
                replay = self._feed.replay(engine, bound, types)
                submissions = max(1, min(RUN_DISPATCHES // len(replay.calls), LONGEST_RUN) // replay.most)
                steps = min(submissions * replay.most, max(1, samples // batch - position), limit())
                for name in self._samples:
                    engine.training.hold(name, types[name])
                    engine.set_by_name.discard(name)
                self._feed.seek(engine.state.counters.steps, position)
                engine.launch(bound, steps, replay)
                engine.outputs = bound.outputs
            position += steps
            yield Queued(steps, size, len(replay.calls))


class RankSource:
    """One rank's part of each step. Steps are queued and reported singly, so the ranks' loops match."""

    def __init__(self, session: Session, own: ArraySource | BatchSource) -> None:
        self._runner, self._own, self.loader = runner_of(session), own, own.loader
        agree_on_data(engine_of(session).state.ranks, own.loader, "training")

    def epoch(self, number: int, done: int, limit: Limit) -> Epoch:
        sampler = sampler_of(self.loader)
        with contextlib.closing(self._own.epoch(number, done, lambda: 1)) as steps:
            for _ in range(sampler.steps_after(done)):
                with self._runner.engine().idling() if sampler.is_idle(done) else contextlib.nullcontext():
                    next(steps)
                yield Queued(1, min(sampler.span, sampler.count - done), RUN_DISPATCHES)
                done += sampler.span


Source = ArraySource | BatchSource | RankSource


def source_for(
    session: Session, loader: DataLoader, data_input: str, label_input: str, store: FeedStore
) -> Source:
    own = (
        BatchSource(session, loader)
        if isinstance(loader, DatasetLoader)
        else ArraySource(session, loader, data_input, label_input, store)
    )
    return own if sampler_of(loader).ranks == 1 else RankSource(session, own)
