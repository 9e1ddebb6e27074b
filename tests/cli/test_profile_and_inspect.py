import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Ceilings
from gradkiln.backends.vulkan.glslang import prefers_spirv
from gradkiln.cli import COMMANDS, _parser, main, profile
from gradkiln.tools.inspect import picture
from gradkiln.train.engine import trace

from support.trace import of_kind, read_trace

NAME = 'w "];<b>&amp;\\N\x1b\n'
MODEL = f"""\
import gradkiln as gk
def build():
    g = gk.Graph()
    x = g.input("x", ["batch", 33])
    h = x @ g.parameter({NAME!r}, [33, 65])
    h = g.tanh(h)
    y = h @ g.parameter("w2", [65, 7])
    g.set_outputs([g.cross_entropy_loss(y, g.input("labels", ["batch"], dtype="int32"))])
    return g
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    yield ["model.py:build", "--size", "batch=19"]
    trace.switch(None)


@pytest.fixture
def run(model, capsys, any_device):
    def run(command, *options, device=any_device):
        assert main([command, *model, "--device", device, *options]) == 0, capsys.readouterr().err
        printed = capsys.readouterr().out
        assert "\x1b" not in printed
        return json.loads(printed) if "--json" in options else printed

    return run


def test_kernel_times_account_for_the_step(run, device, tmp_path):
    found = run("profile", "--json", "--seconds", "0.05", "--trace", "trace.json", device=device)
    step, dispatches = found["step"], found["dispatches"]
    assert sum(each["us"] for each in dispatches) == pytest.approx(step["kernels_us"])
    assert step["kernels_us"] - step["overlap_us"] + step["idle_us"] == pytest.approx(step["span_us"])
    assert min(step["measured_us"], step["kernels_us"]) > 0 and min(step["overlap_us"], step["idle_us"]) >= 0
    assert open_device(device).spec.branches or step["overlap_us"] == 0
    assert min(found["ceilings"]["bytes_per_us"], found["ceilings"]["flops_per_us"]) > 0

    listed = run("inspect", "--dispatches", "--json", device=device)["dispatches"]
    for timed, planned in zip(dispatches, listed, strict=True):
        assert timed["operators"] == planned["operators"]
        assert all(dispatches[earlier]["end_us"] <= timed["start_us"] for earlier in planned["after"])
    with_tanh = next(each for each in dispatches if any("tanh" in names for names in each["operators"]))
    assert {"file": str(tmp_path / "model.py"), "line": 6} in with_tanh["lines"]
    products = 2 * 19 * (2 * 33 * 65 + 3 * 65 * 7)
    assert products < sum(each["flops"] for each in dispatches) < 1.2 * products

    slices = read_trace(tmp_path / "trace.json")[1]
    assert len(of_kind(slices, "kernel")) == (1 + 4 * step["together"]) * len(dispatches)
    assert of_kind(slices, "compile") and trace.current is None


def test_profile_as_text(run, monkeypatch):
    monkeypatch.setattr(profile, "ceilings_of", lambda session: Ceilings(2e3, 3e6, "from the label"))
    printed = run("profile", "--inference", "--seconds", "0.02", "--top", "1")
    assert printed.startswith("Inference step") and len(re.findall(r"^ *\d+ +1 .*%", printed, re.M)) == 1
    for expected in (
        "at model.py:",
        "more rows",
        "2.0 GB/s and 3,000.0 GFLOP/s",
        "from the label",
        "- overlap",
    ):
        assert expected in printed


def test_a_profile_says_that_it_counts_at_the_bounds(run, monkeypatch):
    monkeypatch.setattr(profile, "ceilings_of", lambda session: Ceilings(2e3, 3e6, "from the label"))
    options = "profile", "--inference", "--seconds", "0.01", "--bounds", "batch=auto"
    assert "batch=19 runs in the plan for its bound of 32" in run(*options)
    found = run(*options, "--json")
    assert (found["sizes"], found["bounds"]) == ({"batch": 19}, {"batch": 32})
    products = 2 * 32 * (33 * 65 + 65 * 7)
    assert products < sum(each["flops"] for each in found["dispatches"]) < 1.2 * products


@pytest.mark.parametrize(("precision", "narrow", "tensor_share"), [("bf16", "half", 1), ("tf32", "tf32", 2)])
def test_narrow_products_are_held_against_the_tensor_cores(run, monkeypatch, precision, narrow, tensor_share):
    measure, taken = profile.profile_step, []

    def a_microsecond_each(*arguments):
        measured = measure(*arguments)
        taken.extend(measured.plan.dispatches)
        return dataclasses.replace(measured, dispatch_us=np.ones_like(measured.dispatch_us))

    monkeypatch.setattr(profile, "profile_step", a_microsecond_each)
    monkeypatch.setattr(profile, "ceilings_of", lambda session: Ceilings(2e3, 100, "from the label", 1600))
    printed = run("profile", "--inference", "--seconds", "0.001", "--dispatches", "--precision", precision)
    assert "tensor cores 1.6 GFLOP/s for products of halves, 0.8 in tf32" in printed
    shares = dict(re.findall(r"^ *(\d+) +1 .* (\d+)%  ", printed, re.M))
    assert {each.narrow for each in taken} == {narrow, ""}
    for number, each in enumerate(taken):
        ceiling = 1600 / tensor_share if "matmul" in each.label else 100
        assert int(shares[str(number)]) == pytest.approx(100 * each.flops / ceiling, abs=0.51)


def test_the_timeline_puts_overlapping_dispatches_in_lanes():
    drawn = profile.timeline(np.array([[0, 4], [5, 8], [6, 10], [9.9, 10]]), columns=20)
    assert drawn.splitlines() == ["[0======  [1====   [", "            [2======", "0            10.0 us"]


def test_the_ir_after_each_pass(run, monkeypatch, model, capsys):
    assert " = grad(" in run("inspect", "--ir", "lowering")
    differentiated = run("inspect", "--ir", "autodiff", "--json")["ir"]
    assert " = grad(" not in differentiated and "gradient:w2" in differentiated
    assert "\nkernel matmul_" in run("inspect", "--ir", "fuse")
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", "rewrite")
    assert main(["inspect", *model, "--ir", "rewrite"]) == 1
    assert "switches it off" in capsys.readouterr().err


def test_the_report(run):
    report = run("inspect", "--inference", "--json")["report"]
    assert report["kernels_after"] < report["kernels_before"]
    assert f"in {report['dispatches']} dispatches" in run("inspect", "--inference")


def test_a_kernels_source(run, device):
    found = run("inspect", "--inference", "--source", "0", "--json", device=device)
    language, mark = {
        "cpu": ("LLVM IR", "define "),
        "vulkan": ("GLSL", "void main()") if prefers_spirv() else ("WGSL", "@compute"),
        "cuda": ("CUDA C", "__global__"),
    }[device]
    assert found["language"] == language and mark in found["source"]


def test_the_memory_plan(run):
    found = run("inspect", "--memory", "--json")
    assert {"name": f"parameter:{NAME}", "shape": [33, 65], "dtype": "float32", "bytes": 8580} in found[
        "slots"
    ]
    for n, a in enumerate(found["scratch"]):
        assert a["offset"] + a["bytes"] <= found["arenas"][a["arena"]]
        for b in found["scratch"][:n]:
            together = a["first"] < b["last"] and b["first"] < a["last"]
            apart = a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]
            assert apart or not together
    assert re.search(r"10.16 KiB  parameter\n.*float32\[19, 65\]", run("inspect", "--memory"), re.S)


def test_the_picture_groups_fused_operators(run, tmp_path, monkeypatch):
    run("inspect", "--inference", "--picture", "all.dot")
    clusters = re.findall(r"subgraph cluster_.*?\n  }", (tmp_path / "all.dot").read_text(), re.S)
    assert any('"matmul [' in cluster and '"tanh [19, 65]"' in cluster for cluster in clusters)
    monkeypatch.setattr(picture, "MOST_OPERATORS", 0)
    run("inspect", "--inference", "--picture", "part.dot", "--only", "1-99")
    part = (tmp_path / "part.dot").read_text()
    assert (
        "from dispatch 0" in part
        and "writes output:0" in part
        and "cluster" not in part
        and '"0: ' not in part
    )


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_a_name_as_text(run, tmp_path):
    run("inspect", "--picture", "step.svg")
    texts = [each.text for each in ElementTree.parse(tmp_path / "step.svg").findall(".//{*}text")]
    assert texts.count('parameter:w "];<b>&amp;\\N\\x1b\\n') == 2


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("profile absent.py:build", "no file"),
        ("profile model.py:build", "--size NAME=N"),
        ("profile mnist --seconds nan", "--seconds takes"),
        ("profile mnist --top -1", "--top takes"),
        ("profile mnist --device tpu", "unknown device"),
        ("inspect model.py:absent", "no function"),
        ("inspect model.py:build --size rows=3", "rows"),
        ("inspect model.py:build --size batch=19 --bounds batch=16", "past its bound of 16"),
        ("inspect model.py:build --size batch=19 --bounds exact", "--bounds takes NAME=N"),
        ("inspect mnist --inference --source 99", "there is no dispatch 99"),
        ("inspect mnist --ir fusion", "after lowering, "),
        ("inspect mnist --tuning absent.jsonl", "absent.jsonl"),
        ("inspect mnist --picture step.gif", "ends in .dot"),
        ("inspect mnist --picture step.png", "install graphviz"),
        ("inspect mnist --inference --picture model.py/step.dot", "cannot write"),
        ("inspect mnist --picture step.dot --only 3-1", "--only takes"),
        ("inspect mnist --only 3", "goes with --picture"),
    ],
)
def test_bad_input_gets_one_line(argv, message, model, capsys, monkeypatch, any_device):
    monkeypatch.setenv("GRADKILN_DEVICE", any_device)
    monkeypatch.setattr(picture.shutil, "which", lambda name: None)
    assert main(argv.split()) == 1
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert {_parser().parse_args(line.partition(" >")[0].split()[1:]).command for line in examples} == {
        command
    }


def test_a_closed_pipe_is_no_error_message():
    command = [sys.executable, "-m", "gradkiln", "devices"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 141 and "Error" not in done.stderr
