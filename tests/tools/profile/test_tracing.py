import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.ir.plan import Dispatch
from gradkiln.ir.types import Origin
from gradkiln.tools.profile.trace_file import write_trace
from gradkiln.train.engine import trace

from support.paths import TESTS
from support.trace import of_kind, read_trace
from support.train import BATCH, regression, samples


@pytest.fixture
def saved(tmp_path):
    def save(**keywords):
        gk.profiler.save(tmp_path / "trace.json", **keywords)
        return read_trace(tmp_path / "trace.json")

    return save


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def stepped(device, plans):
    session = gk.build_session_cached(regression(), plans / device, device=device)
    session.step(samples())
    return session


def test_passes_host_work_and_kernels_share_a_timeline(device, plans, saved):
    gk.profiler.init()
    session = gk.build_session(regression(), device=device)
    session.step(samples())
    for _ in range(40):
        session.step()
    traced = session.read_param("fc.w")
    _, slices = saved(stop=True)

    passes = [event["name"] for event in of_kind(slices, "compile")]
    wanted = ["compile step", "lowering", "autodiff", "update", "rewrite", "fuse", "plan", "codegen"]
    assert [name for name in passes if name in wanted] == wanted
    host, kernels = of_kind(slices, "host"), of_kind(slices, "kernel")
    assert {"upload", "load code", "step", "read"} <= {event["name"] for event in host}
    dispatches = session.plan().dispatches
    assert sorted(event["name"] for event in kernels) == sorted(each.label for each in dispatches * 41)
    assert sum(event["args"]["flops"] for event in kernels) == 41 * sum(each.flops for each in dispatches)
    assert any("train.py:" in event["args"]["lines"] for event in kernels)
    asked = [event for event in host if event["name"].startswith("step")]
    for on_host, on_device in zip(asked, of_kind(slices, "submission"), strict=True):
        assert on_host["name"] == on_device["name"] and on_host["ts"] <= on_device["ts"]
    # The clocks are matched to a launch's latency, and may drift a little.
    assert max(event["end"] for event in kernels) <= max(event["end"] for event in host) + 1000

    plain = stepped(device, plans)
    for _ in range(40):
        plain.step()
    np.testing.assert_array_equal(traced, plain.read_param("fc.w"))


def test_a_trace_takes_the_steps_between_init_and_save_of_an_older_session(device, plans, saved):
    session = stepped(device, plans)
    session.step()
    gk.profiler.init()
    for total in (3, 6):
        for _ in range(3):
            session.step()
        assert len(of_kind(saved()[1], "kernel")) == total * len(session.plan().dispatches)
    saved(stop=True)
    assert not set(vars(open_device(device))) & {"write", "read", "record", "wait"}
    with pytest.raises(gk.InputError, match=r"profiler\.init"):
        saved()


def test_a_long_run_is_cut_off_and_says_so(any_device, plans, saved, monkeypatch, caplog):
    monkeypatch.setattr(trace, "LIMITS", {trace.COMPILE: 5, trace.HOST: 30, trace.KERNEL: 20})
    session, plain = stepped(any_device, plans), stepped(any_device, plans)
    gk.profiler.init()
    for _ in range(100):
        session.step(samples())
    document, slices = saved(stop=True)
    assert len(of_kind(slices, "host")) == 30
    assert 20 <= len(of_kind(slices, "kernel")) < 20 + len(session.plan().dispatches)
    notes = [event["name"] for event in document["traceEvents"] if event["ph"] == "i"]
    assert notes == document["otherData"]["notes"] and len(notes) == 2
    assert "limit of 20 kernel events" in caplog.text
    for _ in range(100):
        plain.step(samples())
    assert session.read_loss() == plain.read_loss()


def test_a_trainer_shows_its_epochs_and_its_waits_for_data(any_device, plans, saved):
    session = stepped(any_device, plans)
    loader = gk.DataLoader.from_dataset(range(3 * BATCH), lambda items: samples(), batch_size=BATCH)
    gk.profiler.init()
    gk.Trainer(session, gk.TrainConfig(log_interval=0)).train(loader, 2)
    names = [event["name"] for event in of_kind(saved()[1], "host")]
    assert {"epoch 0", "epoch 1", "wait for data", "report steps"} <= set(names)
    assert names.count("step") == 6


def test_a_device_that_cannot_stamp_still_trains(any_device, plans, saved, monkeypatch):
    def refuse(self, calls):
        raise gk.DeviceError("it has no timestamp queries")

    session = stepped(any_device, plans)
    before = session.read_loss()
    monkeypatch.setattr(type(open_device(any_device)), "record_timed", refuse)
    gk.profiler.init()
    session.step()
    document, slices = saved()
    assert session.read_loss() < before and not of_kind(slices, "kernel")
    assert document["otherData"]["notes"] == ["kernels are left out: it has no timestamp queries"]


def test_overlapping_kernels_get_tracks_of_their_own_and_names_stay_text(tmp_path):
    class Card:
        host_clock, spec = False, SimpleNamespace(backend="cuda", name="card")

    file = 'a"},\n\\\udc80é.py'
    recording, card_zero = trace.Trace(), 1_798_000_000 * 10**9
    dispatches = [Dispatch(0, (), (), label, (Origin(file, 3),)) for label in "abcd"]
    stamps = card_zero + np.array([[0, 3001], [1000, 2003], [1500, 5000], [3001, 4000]])
    recording.submissions[Card()] = [
        trace.Submission("step", recording.started + asked, dispatches, stamps + late)
        for asked, late in ((7000, 0), (8000, 5000))
    ]
    write_trace(tmp_path / "trace.json", recording)
    kernels = of_kind(read_trace(tmp_path / "trace.json")[1], "kernel")
    assert [event["track"][-1] for event in kernels] == list("01200120")
    assert [event["ts"] for event in kernels] == [7, 8, 8.5, 10.001, 12, 13, 13.5, 15.001]
    assert kernels[0]["args"]["lines"] == f"{file}:3"


def test_a_path_that_cannot_be_written_loses_nothing(tmp_path, saved):
    gk.profiler.init()
    with trace.span("kept"):
        pass
    with pytest.raises(gk.DataError, match="cannot write the trace"):
        gk.profiler.save(tmp_path, stop=True)
    with pytest.raises(gk.InputError, match="a path must be"):
        gk.profiler.save(3)
    assert [event["name"] for event in saved()[1]] == ["kept"]


def run_traced(code, path):
    search = os.pathsep.join([str(TESTS), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    environment = os.environ | {"GRADKILN_TRACE": str(path), "PYTHONPATH": search}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_environment_traces_a_whole_process_and_loads_no_compiler(device, plans, tmp_path):
    dispatches = stepped(device, plans).plan().dispatches
    code = f"""if True:
        import os, sys, gradkiln as gk
        from support import train
        graph = train.regression()
        session = gk.build_session_cached(graph, {str(plans / device)!r}, device={device!r})
        session.step(train.samples())
        session.step()
        assert "GRADKILN_TRACE" not in os.environ
        assert session.from_cache == ("tvm" not in sys.modules)
    """
    run_traced(code, tmp_path / "trace.json")
    kernels = of_kind(read_trace(tmp_path / "trace.json")[1], "kernel")
    assert sum(event["args"]["bytes"] for event in kernels) == 2 * sum(each.nbytes for each in dispatches)


def test_the_environments_path_may_name_the_process_or_be_wrong(tmp_path):
    done = run_traced("import os, gradkiln; print(os.getpid())", tmp_path / "{pid}.json")
    assert read_trace(tmp_path / f"{done.stdout.strip()}.json")[0]["otherData"]["version"] == 1
    errors = run_traced("import gradkiln", tmp_path).stderr
    assert "GRADKILN_TRACE: cannot write" in errors and "Traceback" not in errors
