import dataclasses
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.cpu import host, objects
from gradkiln.backends.cuda import nvrtc
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.wgpu import codegen as wgsl
from gradkiln.frontend.analysis import graph_digest
from gradkiln.ir.support import cache_folder
from gradkiln.passes.context import PassContext
from gradkiln.train.build import compiler, sessions, toolchain
from gradkiln.train.build.compiler import RUN, STEP, Entry
from gradkiln.train.build.tuning_records import Records
from gradkiln.train.build.user_cache import context_parts, open_cache
from gradkiln.train.metrics.meter import Meter

from support.kernel_cases import cases
from support.paths import TESTS
from support.plans import BRANCHING
from support.train import regression, samples

pytestmark = pytest.mark.usefixtures("user_cache")


def scaled(factor, start=1.0):
    g = gk.Graph()
    g.set_outputs([g.sum_all(g.parameter("x", [1], init=np.array([start])) * factor)])
    return g


def outcome(graph, device, **keywords):
    session = gk.build_session(graph, device=device, **keywords)
    session.step()
    return session.from_cache, session.read_loss()


def child(*arguments, seed):
    command = [sys.executable, TESTS / "programs/cached_builds.py", *arguments]
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_new_process_compiles_nothing_and_imports_no_compiler(any_device):
    (cold,), (warm,) = (child(any_device, "sessions", seed=seed) for seed in (1, 2))
    assert {"step", "run", "feed", "half copies"} <= set(cold["compiled"])
    assert warm == {"numbers": cold["numbers"], "compiled": [], "imported": []}


def test_so_it_is_for_pytorch_and_a_cached_forward_pass_takes_a_new_backward_one(need):
    pytest.importorskip("torch")
    (cold,) = child(need("cpu"), "pytorch", seed=1)
    warm, other = child("cpu", "pytorch", "another_loss", seed=2)
    assert {"forward pass", "backward pass", "step"} <= set(cold["compiled"])
    assert warm == {"numbers": cold["numbers"], "compiled": [], "imported": []}
    assert other["compiled"] == ["backward pass"]


def test_constants_are_in_the_key_and_weights_in_no_entry(device, user_cache):
    found = [outcome(graph, device) for graph in (scaled(2, 1234.5), scaled(3), scaled(3, 5.0), scaled(2))]
    assert found == [(False, 2469), (False, 3), (True, 15), (True, 2)]
    held = b"".join(path.read_bytes() for path in user_cache.iterdir())
    assert np.float32(1234.5).tobytes() not in held and b"test_user_cache" not in held


def test_damage_costs_a_warning_and_a_build(any_device, user_cache, caplog):
    outcome(scaled(2), any_device)
    for path in user_cache.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert outcome(scaled(2), any_device) == (False, 2) and "damaged" in caplog.text
    caplog.clear()
    assert outcome(scaled(2), any_device) == (True, 2) and not caplog.text


def test_a_folder_that_cannot_be_made_costs_one_warning(any_device, user_cache, caplog):
    user_cache.parent.touch()
    assert outcome(scaled(2), any_device) == (False, 2)
    assert caplog.text.count("cannot use the cache") == 1


def test_builds_keep_it_within_its_bound(any_device, user_cache, monkeypatch):
    monkeypatch.setattr(cache_folder, "MOST_FILES", 1)
    assert [outcome(scaled(2), any_device)[0] for _ in range(2)] == [False, True]
    assert len(list(user_cache.iterdir())) == 1


def test_a_file_of_plans_is_filled_from_it_and_keeps_its_meaning(any_device, tmp_path, monkeypatch):
    outcome(scaled(2), any_device)
    monkeypatch.setattr(compiler, "compile_ir", lambda *_: pytest.fail("it compiled"))
    assert not gk.build_session_cached(scaled(2), tmp_path / "plans", device=any_device).from_cache
    monkeypatch.setenv("GRADKILN_CACHE", "off")
    assert gk.build_session_cached(scaled(2), tmp_path / "plans", device=any_device).from_cache


def test_dumps_are_written_though_the_plan_is_cached(any_device, tmp_path, monkeypatch):
    outcome(scaled(2), any_device)
    monkeypatch.setenv("GRADKILN_DUMP_IR", str(tmp_path / "dumps"))
    assert outcome(scaled(2), any_device) == (False, 2) and list(tmp_path.glob("dumps/*-fuse.txt"))


def test_a_process_whose_source_has_changed_neither_reads_nor_writes(any_device, user_cache, monkeypatch):
    outcome(scaled(2), any_device)
    before, edited = set(user_cache.iterdir()), user_cache.with_name("edited.py")
    monkeypatch.setattr(toolchain, "_IMPORTED", time.time() - 60)
    monkeypatch.setattr(toolchain, "_source_files", lambda: [edited])
    edited.touch()
    assert [outcome(scaled(factor), any_device) for factor in (2, 3)] == [(False, 2), (False, 3)]
    assert set(user_cache.iterdir()) == before


MODEL = """
g = gk.Graph()
q = g.parameter("q", [1, 2, 16, 4], init=0.5)
weights = g.softmax(q @ g.transpose(q, [0, 1, 3, 2]))
g.set_outputs([g.mean_all(weights @ q), weights])
"""


def test_the_report_and_the_plan_name_the_lines_as_they_now_stand(any_device, tmp_path, monkeypatch):
    def built(name, text):
        (path := tmp_path / name).write_text(text)
        exec(compile(text, str(path), "exec"), names := {"gk": gk})
        session, report = gk.build_session_with_report(names["g"], device=any_device)
        return report, [each.origins for each in session.plan().dispatches]

    first, _ = built("old.py", MODEL)
    moved = "\n\n" + MODEL.replace("weights", "shares")
    warm, warm_lines = built("new.py", moved)
    monkeypatch.setenv("GRADKILN_CACHE", "off")
    cold, cold_lines = built("new.py", moved)
    assert warm == dataclasses.replace(cold, seconds=first.seconds, from_cache=True)
    assert "at new.py:6: shares = " in warm.missed[0] and warm_lines == cold_lines
    assert "loaded from the cache" in str(warm) and "cache" not in str(cold)


def test_tuning_records_are_in_the_key_and_their_warnings_are_repeated(any_device, tmp_path, caplog):
    kernel = next(iter(gk.build_session(scaled(2), device=any_device).plan().tuning))
    choice = {"kernel": kernel, "settings": {"tile": 0}, "step": "", "run": ""}
    (path := tmp_path / "records").touch()
    Records(open_device(any_device).spec, path).append([("choice", choice)])
    for hit in (False, True):
        caplog.clear()
        assert outcome(scaled(2), any_device, tuning=path) == (hit, 2)
        assert caplog.text.count("skipping a tuning record") == 1
    assert outcome(scaled(2), any_device) == (True, 2)


@pytest.fixture
def is_new(any_device, monkeypatch):
    """Whether a plan is compiled. Nothing is run, so an empty plan stands for each."""
    compiled = []

    def empty(*_):
        compiled.append(True)
        return gk.ExecutionPlan((), (), {}, (), (), ())

    def ask(graph=None, kind=STEP, metrics=(), change=None, **keywords):
        engine = sessions.build_engine(graph or regression(), {"device": any_device, **keywords}, True)
        vars(engine.compiler).update(change or {})
        compiled.clear()
        entry = Entry(kind, engine.all_outputs, meter=Meter(engine, metrics) if metrics else None)
        engine.compiler.plan(entry, engine.state.schema)
        return bool(compiled)

    monkeypatch.setattr(compiler, "compile_ir", empty)
    return ask


def test_every_option_that_shapes_a_plan_is_in_its_key(is_new, any_device, monkeypatch):
    def rule(factor):
        return gk.Optimizer.from_rule(
            lambda g, w, gradient, state, numbers: (w - factor * gradient, state), 1.0
        )

    different = [
        {},
        {"kind": RUN},
        {"precision": "bf16"},
        {"precision": "bf16", "kind": RUN},
        {"params": "fc.*"},
        {"ema_decay": 0.9},
        {"optimizer": gk.Optimizer.adam(0.1)},
        {"optimizer": rule(1.0)},
        {"optimizer": rule(2.0)},
        {"change": {"guarded": False}},
        {"change": {"even_batches": True}},
        {"change": {"spec": dataclasses.replace(open_device(any_device).spec, cores=999)}},
    ]
    assert [each for each in different if not is_new(**each)] == []
    assert [each for each in different if is_new(**each)] == []
    assert not is_new(seed=5) and not is_new(optimizer=gk.Optimizer.adam(0.5, beta1=0.1))
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", "join")
    assert is_new()
    monkeypatch.setattr(toolchain, "_source_digest", lambda: "another")
    assert is_new()
    monkeypatch.setattr(toolchain, "_version", lambda *_: "another")
    assert is_new()


def test_all_that_the_passes_are_told_is_in_the_key():
    told = {f"context {field.name}" for field in dataclasses.fields(PassContext)}
    left_out = {"context observer", "context record", "context cache"}
    assert told - set(context_parts(PassContext(BRANCHING))) == left_out


def test_a_metric_is_known_by_its_base_its_loss_and_its_target(is_new):
    def model(dtype="int32"):
        g = gk.Graph()
        scores = g.input("x", [4, 3]) * g.parameter("w", [3], init=1.0)
        g.input("labels", [4] if dtype == "int32" else [4, 3], dtype=dtype)
        g.set_outputs([g.mean_all(scores), scores, g.sum_all(scores)])
        return g

    def mine(base):
        return [type("Mine", (base,), {})()]

    different = [
        {"graph": model(), "metrics": [gk.LossMetric()]},
        {"graph": model(), "metrics": [gk.LossMetric()], "loss": 2},
        {"graph": model(), "metrics": mine(gk.AccuracyMetric)},
        {"graph": model(), "metrics": mine(gk.PerplexityMetric)},
        {"graph": model("float32"), "metrics": mine(gk.PerplexityMetric)},
    ]
    assert [[is_new(kind=RUN, **each) for each in different] for _ in range(2)] == [[True] * 5, [False] * 5]


def test_a_check_that_no_output_needs_still_moves_the_fault_codes(is_new):
    def model(unused):
        g = gk.Graph()
        x, holds = g.parameter("x", [], init=1.0), g.input("holds", [], dtype="bool")
        g.set_outputs([g._asserted(x, holds, "it must hold")])
        if unused:
            g._asserted(x, holds, "another")
        return g

    assert graph_digest.fingerprint(model(False)) == graph_digest.fingerprint(model(True))
    assert [is_new(model(unused)) for unused in (False, True, False)] == [True, True, False]


def counted(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("backend", ["cpu", "cuda", "vulkan"])
def test_only_launches_that_are_new_or_have_other_settings_are_compiled(backend, monkeypatch):
    spec = {
        "cpu": host.describe(),
        "cuda": spec_for("sm_90"),
        "vulkan": dataclasses.replace(BRANCHING, backend="vulkan"),
    }[backend]
    first, second = (each.launch[:1] for each in cases("pointwise")[:2])
    cache = open_cache(spec)
    cold = compile_launches([first, second], spec, cache=cache)
    maker = {"cpu": (objects, "from_tir"), "cuda": (nvrtc, "compile_cubin"), "vulkan": (wgsl, "_generate")}
    calls = counted(monkeypatch, *maker[backend])
    assert compile_launches([first, second], spec, cache=cache) == cold
    # The CPU's small functions that hand out tasks are made anew for each plan.
    assert len(calls) <= (backend == "cpu")
    other = {second[0].key: list(settings_space(second[0], spec))[-1]}
    calls.clear()
    tuned = compile_launches([second, first], spec, other, cache=cache)
    assert 1 <= len(calls) <= 1 + (backend == "cpu")
    for path in cache.path.iterdir():
        path.unlink()
    assert compile_launches([second, first], spec, other, cache=cache) == tuned


def test_an_edited_model_compiles_its_new_kernels_alone_and_gives_a_cold_builds_bits(
    device, user_cache, monkeypatch
):
    def run(factor):
        g = regression()
        g.set_outputs([g.sum_all(g.tanh(g.outputs["pred"]) * factor)])
        session = gk.build_session(g, device=device)
        session.step({"x": samples()["x"]})
        return session.read_param("fc.w").tobytes()

    def kernels():
        return len(list(user_cache.glob("*.kernel")))

    run(2.0)
    first = kernels()
    edited = run(3.0)
    assert first < kernels() < 2 * first
    monkeypatch.setenv("GRADKILN_CACHE", "off")
    assert run(3.0) == edited
