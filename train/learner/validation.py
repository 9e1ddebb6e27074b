"""Running a model over validation data, with its metrics summed on the device."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...ir.support.errors import DataError
from ..build.compiler import RUN
from ..data.loader import Batch, DataLoader, DatasetLoader, sampler_of, with_sampler
from ..data.loader_inputs import all_batches_fixed, any_batch_fixed, arrays_for, batch_types
from ..data.one_length import marked_exact
from ..distributed.agreement import agree_on_data
from ..engine.named_memory import check_present
from ..engine.throttle import Throttle
from ..metrics.meter import Meter, Totals
from ..metrics.metric import AnyMetric, LossMetric
from ..session import Session, engine_of, runner_of

# The device sums in float32, so its sums move into the host's float64 this often.
_BATCHES_BETWEEN_SNAPSHOTS = 256


def validation_meter(session: Session, metrics: Sequence[AnyMetric]) -> Meter:
    return Meter(engine_of(session), [LossMetric(), *metrics])


class Validation:
    """`left_out` counts the samples of a short last batch that the graph or the loader cannot take.

    Ranks take in turn the batches that one process would have, so their number changes no result.
    """

    def __init__(
        self, session: Session, loader: DataLoader, meter: Meter, data_input: str, label_input: str
    ) -> None:
        self._ranks = engine_of(session).state.ranks
        if self._ranks.size > 1:
            agree_on_data(self._ranks, loader, "validation")
            whole = copy.copy(sampler_of(loader))
            whole.rank, whole.ranks = 0, 1
            loader = with_sampler(loader, whole)
        self._runner, self._loader, self._meter = runner_of(session), loader, meter
        engine = engine_of(session)
        needed = engine.needed(RUN, engine.all_outputs, meter)
        count, batch = loader.num_samples, loader.batch_size
        if isinstance(loader, DatasetLoader):
            fixed = all_batches_fixed(engine, needed)
        else:
            self._arrays = arrays_for(engine, loader, data_input, label_input, needed)
            remedy = "the validation data does not supply it, so add it there or call set_input"
            check_present(needed, {*self._arrays, *engine.set_by_name}, remedy)
            fixed = any_batch_fixed(engine, self._arrays)
        if fixed and count < batch:
            raise DataError(
                f"the validation data has {count} samples, fewer than one batch of {batch}: give it more, "
                'or name the graph\'s batch size, as in ["batch", 784]'
            )
        sampler_of(loader).fit_graph(fixed)
        self.left_out = max(0, count - len(loader) * batch)
        reason = f"the graph's batch size is fixed at {batch}" if fixed else "its loader has drop_last=True"
        self.note = f"Validation leaves out {self.left_out} of {count} samples, because {reason}."
        if not isinstance(loader, DatasetLoader):
            sizes = {min(batch, count), (count - self.left_out) % batch or min(batch, count)}
            self._types = {size: batch_types(engine, self._arrays, size) for size in sizes}
            # Now, so that a plan that cannot be made or does not fit is found before an epoch is spent.
            held = engine.named_types()
            for types in self._types.values():
                engine.prepare(RUN, engine.all_outputs, held | types, engine.evaluation, meter, exact=True)

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """The same in every epoch, each with whether it gets an exact plan."""
        every = sampler_of(self._loader).batch_rows(0)
        own = itertools.islice(every, self._ranks.rank, None, self._ranks.size)
        if isinstance(self._loader, DatasetLoader):
            engine, padding = self._runner.engine(), self._loader.padding
            for batch, exact in marked_exact(engine, self._loader, own):
                yield padding.for_graph(engine, batch, False, self._meter) if padding else batch, exact
            return
        for rows in own:
            types = self._types[len(rows)]
            yield {name: array[rows].reshape(types[name].shape) for name, array in self._arrays.items()}, True

    def _throttled(self, batches: Iterable[tuple[Batch, bool]]) -> Iterator[tuple[Batch, bool]]:
        """Waits for the device between them, so that giving up never leaves much to wait for."""
        engine, throttle, queued = self._runner.engine(), Throttle(), 0
        marks: deque[Callable[[], object]] = deque()
        throttle.begin()
        for batch in batches:
            yield batch
            queued += 1
            if queued >= throttle.run:
                marks.append(engine.device.read_later(engine.state.evaluation_draws))
                throttle.queued(queued)
                while throttle.is_full:
                    marks.popleft()()
                    throttle.done()
                queued = 0
                throttle.begin()
        for mark in marks:
            mark()

    def run(self, given_up: Callable[[], bool]) -> dict[str, float] | None:
        """The metrics' values. If it is given up half-way, None, and the Session is as it was."""
        engine, meter, totals = self._runner.engine(), self._meter, Totals()
        draws = engine.device.read(engine.state.evaluation_draws)
        finished = False
        try:
            for count, (batch, exact) in enumerate(self._throttled(self._batches()), 1):
                if given_up():
                    break
                given = engine.checker.check(batch)
                with self._runner.lock:
                    self._runner.evaluate(engine, engine.all_outputs, given, meter, exact)
                if count % _BATCHES_BETWEEN_SNAPSHOTS == 0:
                    totals += meter.snapshot()()
            else:
                finished = True
        except BaseException:
            engine.device.write(engine.state.evaluation_draws, draws)
            raise
        finally:
            totals += meter.snapshot()()
        if not all(self._ranks.meet("validating", finished)):
            engine.device.write(engine.state.evaluation_draws, draws)
            return None
        engine.check_faults()
        if self._ranks.size > 1:
            # A checkpoint holds the leader's count, so the others go on from that too.
            draws = engine.device.read(engine.state.evaluation_draws)
            self._ranks.broadcast("validating", draws)
            engine.device.write(engine.state.evaluation_draws, draws)
        return meter.values(totals.among(self._ranks))
