"""The module that is kept in the repository, and ways to run and rewrite modules."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cpu import host
from gradkiln.backends.devices import survey

from support.paths import STORED

# Never export it again: it stands for the modules that users have. It was built for cpu:x86-64 at batch 1 and
# 4096, from the graph that `kept_outputs` spells out.
KEPT = STORED / "version-1" / "module.gkm"
# The same for Vulkan, at batch 64.
KEPT_VULKAN = KEPT.with_name("module-vulkan.gkm")
# One bf16 matmul for sm_90, whose operands come through tensor maps.
KEPT_HOPPER = STORED / "version-2" / "module-hopper.gkm"
# `bounded_graph` for cpu:x86-64, at batch 1 and 4, and with the bounds 3 and 8 on seq.
KEPT_BOUNDED = STORED / "version-3" / "module-bounded.gkm"
_POSITIONS = np.sin(np.arange(12.0)).reshape(6, 1, 2)
KEPT_WEIGHTS = {"w": np.sin(np.arange(80.0)).reshape(5, 16), "table": np.cos(np.arange(35.0)).reshape(7, 5)}

runs_kept = pytest.mark.skipif(
    "x86-64" not in host.instruction_sets() or sys.platform != "linux" or not survey("cpu")[0].spec,
    reason="it is for the CPU back end on x86-64 Linux",
)

# All that the smallest environment has besides the standard library.
_RUNTIME = {
    "cpu": ["numpy", "tvm_ffi", "tvm_ffi_orcjit", "typing_extensions"],
    "vulkan": ["numpy", "wgpu", "cffi", "_cffi_backend", "pycparser", "rendercanvas"],
    "cuda": ["numpy", "cuda"],
}
_HIDE = """
import sys
class Hide:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {{*sys.stdlib_module_names, "gradkiln", *{}}}:
            if not name.startswith("_sysconfigdata"):
                raise ModuleNotFoundError(f"{{name}} is hidden", name=name)
sys.meta_path.insert(0, Hide())
"""
_FORK = """
import os, signal, threading, time
def work():
    while True:
        run()
run()
threading.Thread(target=work, daemon=True).start()
for _ in range(8):
    time.sleep(0.01)
    if not (child := os.fork()):
        signal.alarm(20)
        run()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"
os._exit(0)
"""


def kept_inputs(rows):
    random = np.random.default_rng(rows)
    return {"x": random.standard_normal((rows, 16), "float32"), "ids": random.integers(0, 7, rows)}


def kept_outputs(inputs, weights=KEPT_WEIGHTS):
    hidden = np.maximum(inputs["x"].astype("float64") @ weights["w"].T, 0)
    return (hidden + weights["table"][inputs["ids"]]) * np.arange(1, 6)


def in_smallest_environment(backend, code, *arguments, **variables):
    """What `code` prints in a new process, from which every other installed package is hidden."""
    command = [sys.executable, "-c", _HIDE.format(_RUNTIME[backend]) + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def forks_amid_runs(setup, *arguments):
    """In a new process, forks while a thread calls the `run()` that `setup` defines. Children call it too."""
    in_smallest_environment("cpu", setup + _FORK, *arguments, GRADKILN_THREADS="2")


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def rewritten(source, target, manifest=None, members=None, compression=zipfile.ZIP_STORED):
    """A copy with right checksums. A member of None is left out."""
    with zipfile.ZipFile(source) as archive:
        found = {name: archive.read(name) for name in archive.namelist()}
    found |= {} if manifest is None else {"manifest.json": json.dumps(manifest)}
    with zipfile.ZipFile(target, "w", compression) as archive:
        for name, data in (found | (members or {})).items():
            if data is not None:
                archive.writestr(name, data)
    return target


def exported(g, path, device, precision="fp32", **keywords):
    """The loaded module of a graph with its initial values."""
    with gk.build_inference_session(g, device=device, precision=precision) as session:
        gk.export(session, path, **keywords)
    return gk.load(path)


def bounded_graph():
    """Its batch is not the first axis, its ids' range follows `seq`, and it has only 6 positions."""
    g = gk.Graph()
    x, ids = g.input("x", ["seq", "batch", 2]), g.input("ids", ["batch"], "int32")
    y = x * g.parameter("w", [6, 1, 2], init=_POSITIONS)[: x.shape[0]]
    picked = g.sum(g.cast(g.one_hot(ids, x.shape[0]), "float32") * g.transpose(y[..., 0]), 1)
    g.set_outputs({"centred": (y - g.mean(y, 0, True))[::2], "picked": picked})
    return g


def bounded_inputs(seq, rows):
    random = np.random.default_rng((seq, rows))
    return {
        "x": random.standard_normal((seq, rows, 2), "float32"),
        "ids": random.integers(seq, size=rows, dtype="i"),
    }


def check_bounded(outputs, inputs):
    y = inputs["x"] * _POSITIONS[: len(inputs["x"])]
    for got, want in zip(
        outputs, [(y - y.mean(0))[::2], y[inputs["ids"], range(y.shape[1]), 0]], strict=True
    ):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=1e-6)
