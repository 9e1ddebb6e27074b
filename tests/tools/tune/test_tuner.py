"""Whole runs of the tuner. Their spaces run out long before the budget, and no other time limit can pass."""

import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import settings_space
from gradkiln.backends.devices import open_device
from gradkiln.backends.settings import as_text
from gradkiln.cli import main
from gradkiln.ir.device import DeviceSpec
from gradkiln.tools.tune import confirmation, driver, entry, jobs, search, worker, workers
from gradkiln.train.build.tuning_records import Records
from gradkiln.train.build.variants import DEFAULT

from programs.planted_worker import FATES, hang_mark

MODEL = """
import gradkiln as gk

def row_sums():
    g = gk.Graph()
    g.set_outputs([g.sum(g.input("x", ["rows", 64]), 1)])
    return g

def nothing():
    return 3

def broken():
    return 1 / 0
"""

TUNED_BUILD = """
import json, sys
import numpy as np
import gradkiln as gk
from gradkiln.train.session import engine_of
from model import row_sums

session = gk.build_inference_session(row_sums(), device=sys.argv[1], tuning="records.jsonl")
x = np.random.default_rng(0).standard_normal((64, 64), "float32")
np.testing.assert_allclose(session.run({"x": x})[0], x.sum(1, "float64"), 1e-5, 1e-5)
assert "gradkiln.tools.tune.workers" not in sys.modules
(bound,) = engine_of(session).bound.values()
print(json.dumps(bound.plan.tuning))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_MOST_COMPILERS", 1)
    monkeypatch.setattr(jobs, "_PATIENCE", (3600, 3600))
    monkeypatch.setattr(workers, "_START_SECONDS", 3600)
    monkeypatch.setattr(driver, "_SECONDS_AFTER_INTERRUPT", 3600)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path


def shorten_spaces(monkeypatch, count):
    def shortened(kernel, spec):
        return dict(list(settings_space(kernel, spec).items())[:count])

    monkeypatch.setattr(search, "settings_space", shortened)


def compare_only(monkeypatch, *variants):
    monkeypatch.setattr(driver, "variants_for", lambda spec: [DEFAULT, *variants])


class HangTimer(threading.Timer):
    """The watchdog's timer, which runs out only for a worker that hangs, never for one that is slow."""

    def __init__(self, interval, function):
        super().__init__(interval, function)
        self.mark = hang_mark(threading.current_thread()._process.pid)

    def run(self):
        while not self.finished.wait(0.05):
            if self.mark.exists():
                return self.function()


def small_training_step():
    g = gk.Graph()
    predicted = g.input("x", [12, 20]) @ g.parameter("w", [20, 9])
    g.set_outputs([g.mse_loss(predicted, g.input("labels", [12, 9]))])
    return g


def test_planted_faults_are_recorded_and_never_chosen(any_device, folder, monkeypatch, capsys):
    monkeypatch.setattr(workers, "WORKER_MODULE", "programs.planted_worker")
    monkeypatch.setattr(workers.threading, "Timer", HangTimer)
    compare_only(monkeypatch)
    shorten_spaces(monkeypatch, len(FATES) + 2)
    command = f"tune model.py:row_sums --inference --size rows=64 --device {any_device} --budget 10h --json"
    assert main([*command.split(), "--tuning", "records.jsonl"]) == 0
    report = json.loads(capsys.readouterr().out)

    failures = {as_text(each["settings"]): each["failure"] for each in report["failures"]}
    causes = sorted(failure.split()[0] for failure in failures.values())
    assert causes == ["RuntimeError:", "crashed", "crashed", "hung", "wrong"]
    (kernel,) = report["kernels"]
    assert kernel["settings"] and as_text(kernel["settings"]) not in failures
    assert (report["default_us"], report["tuned_us"]) == pytest.approx((2000, 500))
    records = Records(open_device(any_device).spec, folder / "records.jsonl", trials=True)
    assert {as_text(r["settings"]) for r in records.of_kind["trial"] if "failure" in r} == set(failures)
    assert not {as_text(r["settings"]) for r in records.of_kind["choice"]} & set(failures)

    path = os.pathsep.join([str(folder), *sys.path])
    built = subprocess.run(
        [sys.executable, "-c", TUNED_BUILD, any_device],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert built.returncode == 0, built.stderr
    assert json.loads(built.stdout) == {kernel["key"]: as_text(kernel["settings"])}


def test_a_worker_that_outlasts_its_patience_is_ended(any_device, folder, monkeypatch):
    (folder / "silent_worker.py").write_text("import time\ntime.sleep(3600)")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(workers, "WORKER_MODULE", "silent_worker")
    monkeypatch.setattr(workers, "_START_SECONDS", 0.1)
    pool = workers.Pool("compiler", 1, open_device(any_device).spec)
    with pytest.raises(workers.Failure, match=r"hung for 0\.1 s"):
        pool.submit("plan", patience=0.1).result()
    pool.close()


def test_a_worker_imports_no_compiler_until_it_is_one():
    heavy = {"tvm", "egglog.bindings", "torch"}
    program = f"import sys, {workers.WORKER_MODULE}; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_nothing_is_called_that_windows_lacks(monkeypatch, folder):
    for module, name in [(os, "nice"), (os, "sched_getaffinity"), (signal, "SIGKILL")]:
        monkeypatch.delattr(module, name, raising=False)
    card = DeviceSpec("vulkan", "a card", "discrete", 100, 4, 1e6, 1.5e7)
    worker.Compiler(card, {})
    with open(folder / "errors", "w+b") as errors:
        errors.write(b"out of memory\n")
        assert workers._cause(-9, errors) == "out of memory"
    program = (
        "import sys; sys.modules.update(torch=None); import tvm\n"
        "sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)\n"
        "import gradkiln.cli.tune, gradkiln.tools.tune.driver, gradkiln.tools.tune.worker"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def assert_tuned_and_right(report, device, path):
    assert not report.failures and report.tuned_us <= report.default_us
    assert all(kernel.tried == kernel.candidates for kernel in report.kernels)
    assert "matmul [12, 20] [20, 9]" in str(report)
    random = np.random.default_rng(0)
    x, labels, w = (random.standard_normal(shape) for shape in [(12, 20), (12, 9), (20, 9)])
    with gk.build_session(small_training_step(), device=device, tuning=path) as session:
        session.set_parameter("w", w)
        session.step({"x": x, "labels": labels})
        gradient = x.T @ (x @ w - labels) * 2 / labels.size
        np.testing.assert_allclose(session.read_param("w"), w - 0.01 * gradient, 1e-5, 1e-6)
        assert set(session.plan().tuning) == {kernel.key for kernel in report.kernels}


def test_an_interrupted_run_keeps_its_trials_and_the_next_resumes(any_device, folder, monkeypatch):
    shorten_spaces(monkeypatch, 2)
    # Whether another way of fusing wins, and so which kernels there are to try, would depend on the clock.
    monkeypatch.setattr(confirmation, "_LEAST_VARIANT_GAIN", 1)
    path, graph, real = folder / "new" / "records.jsonl", small_training_step(), search.Search.measure

    def measure_then_interrupt(self, subject, text, final=False):
        real(self, subject, text, final)
        if not final:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search.Search, "measure", measure_then_interrupt)
        gk.tune(graph, device=any_device, budget="10h", tuning=path)
    spec = open_device(any_device).spec
    records = Records(spec, path, trials=True)
    assert len({(r["kernel"], as_text(r["settings"])) for r in records.of_kind["trial"]}) == 1
    assert set(records.of_kind["step"][-1]["compared"]) == set(driver.variants_for(spec))

    report = gk.tune(graph, device=any_device, budget=36000, tuning=path)
    assert report.resumed == 1 and not report.variants
    assert report.trials == sum(kernel.candidates for kernel in report.kernels) - 1
    assert_tuned_and_right(report, any_device, path)


def test_a_variant_that_wins_by_chance_gives_the_search_back_to_the_default(any_device, monkeypatch):
    searched = []

    def compare(self, setups, rounds, seconds, patience):
        """The variant wins only its first comparison."""
        other = 200.0 if searched else 50.0
        return [[100.0 if setup.plan.variant == DEFAULT else other] * rounds for setup in setups]

    def run(self, *arguments, real=search.Search.run):
        searched.append(set(self.subjects))
        return real(self, *arguments)

    monkeypatch.setattr(jobs.JobPool, "compare", compare)
    monkeypatch.setattr(search.Search, "run", run)
    monkeypatch.setattr(driver, "_CLOSE", 100)
    shorten_spaces(monkeypatch, 2)
    compare_only(monkeypatch, "no rewrite")
    report = gk.tune(small_training_step(), device=any_device, budget="10h", tuning="records.jsonl")
    assert (report.variants, report.variant) == ({"no rewrite": 0.5}, DEFAULT)
    assert searched[0] != searched[-1] == {kernel.key for kernel in report.kernels}
    assert_tuned_and_right(report, any_device, "records.jsonl")


def test_the_other_devices_tune(device, any_device, monkeypatch):
    if device == any_device:
        pytest.skip("it needs a second device")
    shorten_spaces(monkeypatch, 2)
    compare_only(monkeypatch, "no join")
    report = gk.tune(small_training_step(), device=device, budget="10h", tuning="records.jsonl")
    assert_tuned_and_right(report, device, "records.jsonl")


def test_a_variant_with_wrong_gradients_is_refused_and_its_record_superseded(
    any_device, folder, monkeypatch, caplog
):
    monkeypatch.setattr(workers, "WORKER_MODULE", "programs.wrong_variant_worker")
    monkeypatch.setattr(driver, "_CLOSE", 100)
    shorten_spaces(monkeypatch, 1)
    compare_only(monkeypatch, "no join")
    path, spec = folder / "records.jsonl", open_device(any_device).spec
    optimizer = gk.Optimizer.sgd(0.1, momentum=0.9)
    for _ in range(2):
        caplog.clear()
        report = gk.tune(
            small_training_step(), device=any_device, budget="10h", tuning=path, optimizer=optimizer
        )
        assert "not built with 'no join': wrong in the step's change to parameter:w" in caplog.text
        assert report.variant == DEFAULT and not report.variants
        records = Records(spec, path)
        last = records.of_kind["step"][-1]
        assert last["variant"] == DEFAULT
        records.append([("step", last | {"variant": "no join", "run": last["run"] + " again"})])


def test_a_budget_too_short_for_the_build_changes_nothing(any_device, folder, caplog):
    report = gk.tune(small_training_step(), device=any_device, budget=0.01, tuning="records.jsonl")
    assert report.default_us is None and report.speedup == 1
    assert "nothing was tuned" in caplog.text and "nothing was tuned" in str(report)
    assert (folder / "records.jsonl").read_text() == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py:f", "there is no file 'missing.py'"),
        ("model.py:absent", "has no function 'absent'"),
        ("model.py:nothing", "must return a Graph, but returned int"),
        ("model.py:broken", "failed at line 13: ZeroDivisionError"),
        ("resnet", "MODEL is file.py:function or one of diffusion"),
        ("mnist --budget soon", "a budget is a time such as 60s"),
        ("mnist --size rows", "--size takes NAME=N"),
        ("mnist --size rows=3", "size"),
        ("model.py:row_sums --inference", "--size NAME=N"),
        ("model.py:row_sums --size rows=2", "the loss must be one float32 number"),
        ("mnist --tuning .", "not a regular file"),
    ],
)
def test_bad_input_gets_one_line(any_device, arguments, message, capsys):
    assert main(["tune", "--device", any_device, "--tuning", "records.jsonl", *arguments.split()]) == 1
    captured = capsys.readouterr()
    assert message in captured.err and captured.err.count("\n") == 1 and not captured.out


def test_budgets():
    assert [entry.parse_budget(b) for b in ("60s", "1.5m", "2h", "7", 0.5)] == [60, 90, 7200, 7, 0.5]
    for budget in ("", "s", "-1s", "0s", "1e3", "5 days", "nan", float("inf"), 10**400, 0, True, None):
        with pytest.raises(gk.InputError, match="a budget is a time"):
            gk.tune(small_training_step(), budget=budget)


def test_tune_needs_somewhere_to_write():
    with pytest.raises(gk.InputError, match="nowhere to write"):
        gk.tune(small_training_step(), tuning=False)
