import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.support.imports import uninterrupted

from support.train import Twin, close, regression, samples

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_each_thread_gets_its_own_outputs(build, device, pool):
    session = build(regression(), device, optimizer=gk.Optimizer.sgd(0))

    def ask(seed):
        batch = samples(seed=seed)
        close(session.run(batch, ["pred"])[0], Twin().predict(batch["x"]))
        session.step(batch)
        close(session.read_loss(), Twin().gradients(batch)[0])
        close(session.read_output("pred"), Twin().predict(batch["x"]))

    list(pool.map(ask, range(200)))


def test_a_thread_that_only_watches_sees_the_latest_step(build, any_device, pool):
    session = build(regression(), any_device, optimizer=gk.Optimizer.sgd(0))
    session.step(samples())
    session.read_loss()
    pool.submit(session.step, samples(seed=5)).result()
    close(session.read_loss(), Twin().gradients(samples(seed=5))[0])


def test_no_bare_step_is_lost_among_threads(build, gpu_like, pool):
    session, twin = build(regression(), gpu_like, optimizer=gk.Optimizer.sgd(1e-3)), Twin()
    session.step(samples())
    list(pool.map(lambda n: session.step() if n % 10 else session.wait(), range(500)))
    for _ in range(451):
        twin.step(samples(), 1e-3)
    twin.assert_matches(session)


def test_each_thread_gets_its_own_text(any_device, pool):
    g = gk.Graph()
    config = gk.models.Gpt2Config(13, context=12, layers=1, width=8, heads=1)
    g.set_outputs([gk.models.Gpt2(g, config)(g.input("ids", ["batch", "seq"], "int32"))])
    with gk.Generator(g, device=any_device) as generator:
        alone = [generator.generate([n], 8) for n in range(13)]
        assert len(set(map(tuple, alone))) > 1
        assert list(pool.map(lambda n: generator.generate([n % 13], 8), range(52))) == alone * 4


def in_child(work):
    """ "worked", "refused" or "failed". The alarm only keeps a hang from lasting."""
    child = os.fork()
    if not child:
        status = 2
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            work()
            status = 0
        except gk.DeviceError as error:
            status = 1 if "spawn" in str(error) else 2
        finally:
            os._exit(status)
    return {0: "worked", 1: "refused"}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "failed")


@forks
def test_a_forked_child_runs_what_exists_and_is_refused_the_rest(need, device, tmp_path):
    if device == "cuda" and os.environ.get("GRADKILN_TEST_EMULATE"):
        pytest.skip("the emulator has no driver to lose")
    session = gk.build_session(regression("batch"), device=device)
    session.step(samples())
    session.wait()

    def step(rows):
        session.step(samples(rows))
        session.wait()

    assert in_child(lambda: step(4)) == ("worked" if device == "cpu" else "refused")
    assert in_child(lambda: step(3)) == "refused"
    assert in_child(lambda: gk.export(session, tmp_path / "model.gkm", ["pred"])) == "refused"


@forks
@pytest.mark.parametrize("busy", ["in a call", "loading"])
def test_a_child_forked_while_another_thread_is_busy_is_refused(build, need, busy):
    session, inside, forked = build(regression(), need("cpu")), threading.Event(), threading.Event()

    class Slow(dict):
        def items(self):
            inside.set()
            forked.wait()
            return super().items()

    def load():
        with uninterrupted():
            Slow().items()

    thread = threading.Thread(target=load if busy == "loading" else lambda: session.step(Slow(samples())))
    thread.start()
    inside.wait()
    outcome = in_child((lambda: gk.check(regression())) if busy == "loading" else session.wait)
    forked.set()
    thread.join()
    assert outcome == "refused"
    assert np.isfinite(session.read_param("fc.w")).all()


def test_a_trainer_is_not_disturbed_by_threads_that_run_and_refuses_a_second(build, gpu_like, pool):
    session, twin, data = build(regression(), gpu_like), Twin(), samples(40)
    loader, asked = gk.DataLoader(data, batch_size=4, shuffle=True), []

    class Asker:
        def on_epoch(self, stats):
            asked.extend(pool.submit(session.run, samples(seed=n)) for n in range(20))
            with pytest.raises(gk.InputError, match="already training"):
                pool.submit(gk.Trainer(session).train, loader, 1).result()
            asked.extend(pool.submit(session.run, samples(seed=n)) for n in range(20))

    gk.Trainer(session, callbacks=[Asker()]).train(loader, 3)
    for epoch in range(3):
        twin.epoch(data, 4, epoch)
    twin.assert_matches(session)
    for n, answer in enumerate(asked):
        loss, predicted = answer.result()
        close(loss, np.mean((predicted - samples(seed=n % 20)["labels"]) ** 2))
