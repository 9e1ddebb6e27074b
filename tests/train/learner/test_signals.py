"""How soon a fit saves. The clock is a made-up one, which only the device's work moves."""

import itertools
import signal

import pytest

import gradkiln as gk
from gradkiln.train.build.compiler import Compiler
from gradkiln.train.learner.folder.checkpoints import CheckpointFolder
from gradkiln.train.session import engine_of

from programs.killed_fit import BATCH, At, blobs, classifier, resumable
from support.train import assert_same

pytestmark = pytest.mark.usefixtures("no_picture")


class Clock:
    """That of a device with a queue: time passes only when the host waits for a result."""

    def __init__(self, learner, seconds, patch):
        self.now = self.busy_until = self.idle = 0.0
        self.runs, self.backlog = [], 0.0
        engine = engine_of(learner.session())
        launch, read_later = engine.launch, engine.device.read_later

        def timed_launch(bound, steps=1, replay=None):
            self.runs.append(steps)
            self.idle += self.busy_until == self.now
            self.busy_until += steps * seconds()
            self.backlog = max(self.backlog, self.busy_until - self.now)
            launch(bound, steps, replay)

        def timed_read(memory):
            ready, read = self.busy_until, read_later(memory)

            def wait():
                self.now = max(self.now, ready)
                return read()

            return wait

        patch.setattr(engine, "launch", timed_launch)
        patch.setattr(engine.device, "read_later", timed_read)
        patch.setattr("gradkiln.train.engine.throttle.perf_counter", lambda: self.now)


@pytest.fixture
def saves(monkeypatch):
    steps, settle = [], CheckpointFolder.settle

    def noted(self, latest, is_best):
        steps.append(int(latest.stem.removeprefix("step-")))
        settle(self, latest, is_best)

    monkeypatch.setattr(CheckpointFolder, "settle", noted)
    return steps


@pytest.mark.parametrize("route", ["arrays", "dataset"])
@pytest.mark.parametrize("seconds", [1e-5, 0.02, 5])
def test_the_queue_is_short_in_time_and_never_runs_dry(seconds, route, gpu_like, tmp_path, monkeypatch):
    builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer()
    learner = builder.build(classifier(), gk.Optimizer.sgd(0.1), device=gpu_like)
    clock, data = Clock(learner, lambda: seconds, monkeypatch), blobs(600 * BATCH)
    loader = gk.DataLoader(data, batch_size=BATCH)
    if route == "dataset":
        loader = gk.DataLoader.from_dataset(
            range(600 * BATCH), lambda rows: {k: v[rows] for k, v in data.items()}, batch_size=BATCH
        )
    learner.fit(loader, gk.DataLoader(blobs(200 * BATCH), batch_size=BATCH))
    assert clock.backlog <= max(1, 3 * seconds)
    assert clock.idle == 2, "only as training and validation begin"
    if route == "arrays" and seconds < 1e-3:
        assert len(clock.runs) - 200 < 16


def test_no_timing_changes_a_bit(gpu_like, tmp_path, monkeypatch):
    outcomes, cuts = [], []
    for number, times in enumerate([[1e-6], [9], [0.001, 0.3, 0.02]]):
        learner = resumable(tmp_path / str(number), tmp_path / "plans", gpu_like, epochs=2)
        with monkeypatch.context() as patch:
            cuts.append(Clock(learner, itertools.cycle(times).__next__, patch).runs)
            learner.fit(gk.DataLoader(blobs(1000), batch_size=BATCH))
        outcomes.append((learner.model(), [(record.train, record.valid) for record in learner.history()]))
    assert len(set(map(tuple, cuts))) == 3
    for weights, history in outcomes[1:]:
        assert_same(weights, outcomes[0][0])
        assert history == outcomes[0][1]


def test_no_plan_is_bound_while_a_signal_would_wait_for_it(any_device, cached, tmp_path, monkeypatch):
    graph, handlers = classifier("batch"), []
    builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer()
    learner = builder.build(graph, gk.Optimizer.sgd(0.1), **cached(graph, any_device))
    device = engine_of(learner.session()).device

    def load(*arguments, load=device.load):
        handlers.append(signal.getsignal(signal.SIGTERM))
        return load(*arguments)

    monkeypatch.setattr(device, "load", load)
    learner.fit(gk.DataLoader(blobs(2 * BATCH + 3), batch_size=BATCH))
    assert set(handlers) == {signal.getsignal(signal.SIGTERM)} and learner.history()[0].step == 3


def test_every_counts_steps(any_device, cached, tmp_path, saves):
    builder, graph = gk.LearnerBuilder(tmp_path).with_file_checkpointer(every=7), classifier()
    learner = builder.build(graph, gk.Optimizer.sgd(0.1), **cached(graph, any_device))
    learner.fit(gk.DataLoader(blobs(23 * BATCH), batch_size=BATCH), epochs=2)
    assert saves == [7, 14, 21, 23, 30, 37, 44, 46]


@pytest.mark.parametrize("number, saved", [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_only_a_second_ctrl_c_gives_up_the_save(number, saved, any_device, cached, tmp_path, saves):
    def twice():
        signal.raise_signal(number)
        signal.raise_signal(number)

    builder, graph = gk.LearnerBuilder(tmp_path).with_file_checkpointer().callback(At(1, twice)), classifier()
    learner = builder.build(graph, gk.Optimizer.sgd(0.1), **cached(graph, any_device))
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            learner.fit(gk.DataLoader(blobs(40), batch_size=BATCH))
    finally:
        signal.signal(number, previous)
    assert len(saves) == saved


@pytest.mark.parametrize(("entry", "saved"), [("step", 2), ("run", 3)])
def test_a_signal_does_not_wait_for_a_compilation(entry, saved, tmp_path, monkeypatch, saves):
    data, lower, finished = blobs(2 * BATCH + 3), Compiler.lower, []
    loader = gk.DataLoader.from_dataset(
        range(2 * BATCH + 3), lambda rows: {k: v[rows] for k, v in data.items()}, batch_size=BATCH
    )

    def learner(name):
        builder = gk.LearnerBuilder(tmp_path / name).with_file_checkpointer()
        return builder.build(
            classifier("batch"), gk.Optimizer.sgd(0.1), device="cpu", cache=tmp_path / "plans"
        )

    def signalled(self, asked, layout):
        if asked.kind == entry and dict(asked.sizes) == {"batch": 3}:
            finished.append(signal.raise_signal(signal.SIGTERM))
        return lower(self, asked, layout)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Compiler, "lower", signalled)
        learner("broken").fit(loader, loader)
    assert (saves, finished) == ([saved], [])
    resumed, whole = learner("broken"), learner("whole")
    for each in (resumed, whole):
        each.fit(loader, loader)
    assert_same(resumed.model(), whole.model())
    assert resumed.history()[0].train == pytest.approx(whole.history()[0].train)
