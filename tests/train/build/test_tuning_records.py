"""The file of records, and what builds take from it."""

import dataclasses
import json
import logging
import subprocess
import sys

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.devices import open_device
from gradkiln.ir.device import DeviceSpec
from gradkiln.tools.tune.confirmation import is_faster
from gradkiln.train.build import compiler
from gradkiln.train.build.tuning_records import Records, records_path

SPEC = DeviceSpec("cuda", "Card", "sm_90", 100, 1.0, 1e6, 1e7)

WRITER = f"""
import sys
from pathlib import Path
from gradkiln.ir.device import DeviceSpec
from gradkiln.train.build.tuning_records import Records

records = Records({SPEC!r}, Path(sys.argv[1]))
print(flush=True)
sys.stdin.readline()
for n in range(150):
    trial = {{"kernel": sys.argv[2], "settings": {{"n": n}}, "failure": "x" * 9000}}
    records.append([("trial", trial)])
"""


def choice(kernel, settings, step="other", run="1"):
    return "choice", {"kernel": kernel, "settings": settings, "step": step, "run": run}


def step(name, run, variant="default"):
    return "step", {"step": name, "run": run, "variant": variant, "compared": []}


def write(path, spec, *lines):
    path.touch()
    Records(spec, path).append(lines)


def test_two_writers_lose_nothing(tmp_path, caplog):
    path = tmp_path / "records.jsonl"
    path.touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0]
    found = [(r["kernel"], r["settings"]["n"]) for r in Records(SPEC, path, trials=True).of_kind["trial"]]
    assert sorted(found) == [(name, n) for name in "ab" for n in range(150)]
    assert not caplog.records


@pytest.mark.parametrize(
    "damage",
    [
        b'{"version": 1, "record": "choice", "dev',
        b'{"version": 1, "record": "trial", "dev',
        b"\xff\x00\xfe",
        b"[1]",
        b"[" * 100_000,
        b'{"version": 2, "record": "choice"}',
        b'{"version": 1, "record": ["choice"]}',
        b'{"version": 1, "record": "choice", "device": "d", "kernel": "k", "settings": 3}',
        b'{"version": 1, "record": "step", "device":"","step":"","run":"","variant":"x","compared":[]}',
    ],
    ids=range(9),
)
def test_a_damaged_record_is_skipped_and_the_rest_is_used(tmp_path, caplog, damage):
    path = tmp_path / "records.jsonl"
    write(path, SPEC, choice("before", {"n": 1}))
    with open(path, "ab") as file:
        file.write(damage)
    write(path, SPEC, choice("after", {"n": 2}))
    caplog.clear()
    assert Records(SPEC, path).tuned(str).settings == {"before": '{"n": 1}', "after": '{"n": 2}'}
    assert "damaged tuning record, line 2" in caplog.text


def test_another_devices_records_are_left_alone(tmp_path):
    path, other = tmp_path / "records.jsonl", dataclasses.replace(SPEC, name="Other card")
    write(path, other, choice("k", {"n": 1}))
    before = path.read_bytes()
    assert Records(SPEC, path).tuned(str).settings == {}
    write(path, SPEC, choice("k", {"n": 2}))
    assert path.read_bytes().startswith(before)
    assert Records(other, path).tuned(str).settings == {"k": '{"n": 1}'}


def test_a_tuned_step_keeps_its_own_choices_in_any_order_of_lines(tmp_path):
    lines = [
        *(choice("shared", {"n": 1}, "a", "1"), choice("dropped", {"n": 1}, "a", "1"), step("a", "1")),
        *(choice("shared", {"n": 2}, "a", "2"), step("a", "2", "no join")),
        *(choice("shared", {"n": 3}, "b", "3"), step("b", "3")),
        step("best untuned", "4"),
    ]
    for name, order in {"forward": lines, "backward": lines[::-1]}.items():
        write(tmp_path / name, SPEC, *order)
        records = Records(SPEC, tmp_path / name)
        assert records.tuned(lambda: "a") == ("no join", {"shared": '{"n": 2}'})
        assert records.tuned(lambda: "best untuned") == ("default", {})
        assert records.tuned(lambda: "new") == ("default", {"shared": '{"n": 3}'})


@pytest.mark.parametrize(
    "variant",
    ["dear launches", "cheap launches", "no branches", "no rewrite", "no join", "no tile sums"],
)
def test_every_variant_that_a_record_may_name_is_read(tmp_path, variant):
    write(tmp_path / "records", SPEC, choice("k", {"n": 1}, "a"), step("a", "1", variant))
    assert Records(SPEC, tmp_path / "records").tuned(lambda: "a") == (variant, {"k": '{"n": 1}'})


def test_where_the_records_are(tmp_path, monkeypatch):
    assert records_path(None) is None
    monkeypatch.setenv("GRADKILN_TUNING", str(tmp_path / "named"))
    assert (records_path(None), records_path(False)) == (tmp_path / "named", None)
    monkeypatch.delenv("GRADKILN_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert records_path(True) == tmp_path / "gradkiln" / "tuning.jsonl"


def test_only_a_steady_gain_counts():
    old = [100.0 + 10 * n for n in range(11)]
    assert is_faster([0.98 * t for t in old], old)
    assert not is_faster([0.9999 * t for t in old], old)
    assert not is_faster([t * (0.9 if n < 6 else 1.1) for n, t in enumerate(old)], old)


def test_builds_use_the_records_and_the_plan_cache_follows_them(any_device, tmp_path, monkeypatch, caplog):
    g = gk.Graph()
    x = np.random.default_rng(0).standard_normal((100, 70), "float32")
    w = np.random.default_rng(1).standard_normal((70, 90), "float32")
    product = g.input("x", x.shape) @ g.parameter("w", w.shape, init=w)
    g.set_outputs([g.mean_all(product * product)])
    path, spec, kernels = tmp_path / "records.jsonl", open_device(any_device).spec, set()
    monkeypatch.setenv("GRADKILN_TUNING", str(path))

    def spy(launches, *rest):
        kernels.update(kernel for launch in launches for kernel in launch)
        return compile_launches(launches, *rest)

    def build(**keywords):
        with gk.build_session_cached(g, tmp_path / "plans", device=any_device, **keywords) as session:
            session.step({"x": x})
            np.testing.assert_allclose(session.read_param("w"), w - 0.02 * x.T @ (x @ w) / 9000, 1e-5, 1e-6)
            return session.from_cache, session.plan().binaries

    monkeypatch.setattr(compiler, "compile_launches", spy)
    _, untuned = build()
    matmul = next(kernel for kernel in kernels if kernel.name == "matmul")
    write(path, spec, choice("a kernel of another model", {"n": 1}))
    assert build() == (True, untuned)

    write(path, spec, choice(matmul.key, json.loads(list(settings_space(matmul, spec))[-1]), run="2"))
    cached, tuned = build()
    assert not cached and tuned != untuned and "tuning records changed" in caplog.text
    assert build(tuning=path) == (True, tuned)
    assert not build(tuning=False)[0]

    write(path, spec, choice(matmul.key, {"tile": [10**9, 3]}, run="3"))
    with caplog.at_level(logging.WARNING):
        assert not build()[0]
    assert "skipping a tuning record: matmul" in caplog.text
    with pytest.raises(gk.InputError, match="cannot read the tuning records"):
        build(tuning=tmp_path / "misspelt")


def test_a_recorded_variant_changes_the_plan_and_not_the_numbers(any_device, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.Compiler, "step_key", lambda *_: "this")
    write(tmp_path / "records.jsonl", open_device(any_device).spec, step("this", "1", "no join"))
    g = gk.Graph()
    g.set_outputs([g.input(f"x{n}", [n + 2]) * 3 for n in range(3)])
    inputs, dispatches = {f"x{n}": np.arange(n + 2.0) for n in range(3)}, []
    for tuning in (False, tmp_path / "records.jsonl"):
        with gk.build_inference_session(g, device=any_device, tuning=tuning) as session:
            for got, x in zip(session.run(inputs), inputs.values(), strict=True):
                np.testing.assert_array_equal(got, 3 * x)
            dispatches.append(len(session.plan().dispatches))
    assert dispatches[0] < dispatches[1] == 3
