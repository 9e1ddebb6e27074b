import ctypes
import ctypes.util
import itertools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.cli import main
from gradkiln.deploy.c import library as c_library
from gradkiln.deploy.c.library import check_library, header_path, prefix, write_library
from gradkiln.deploy.module.archive import read_module
from gradkiln.ir.device import DeviceSpec

from support.libraries import FINDS_DRIVER, Library, pointers
from support.modules import (
    KEPT,
    KEPT_BOUNDED,
    bounded_graph,
    bounded_inputs,
    check_bounded,
    forks_amid_runs,
    runs_kept,
)
from support.paths import EXAMPLES

DRIVER = re.findall(r"F\((cu\w+),", Path(c_library.__file__).with_name("cuda.c").read_text())
EXAMPLE = EXAMPLES / "classify.c"
HOSTILE = '"; */ ??/ \\\n#error %s $name é名\U0001f600'
# Each thread has a model of its own, and a child uses the one that the main thread opened.
RUN_AGAIN = """
import ctypes, threading, numpy as np
library, mine = ctypes.CDLL(sys.argv[1]), threading.local()
x, ids, rows = np.ones((409600, 16), "f"), np.zeros(409600, "i"), (ctypes.c_int64 * 1)(409600)
def pointers(*arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
def run():
    if not hasattr(mine, "model"):
        mine.model = ctypes.c_void_p()
        assert library.kept_open(ctypes.byref(mine.model), 2) == 0
    y = np.zeros((409600, 5), "f")
    assert library.kept_run(mine.model, rows, pointers(x, ids), pointers(y)) == 0
    assert y[0].all() and np.allclose(y[::997], y[0])
"""
# A driver whose memory is the host's and whose kernels do nothing. At exit it counts what was not freed.
FALSE_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define SET(name) atoi(getenv(#name))
static int held, made;
__attribute__((destructor)) static void count(void) { fprintf(stderr, "%d held", held); }
static int take(void **at, size_t bytes) {
  return made++ < SET(ALLOCATIONS) ? held++, *at = malloc(bytes), 0 : 2;
}
static int drop(void *at) { return held--, free(at), 0; }
int cuDriverGetVersion(int *n) { return *n = SET(VERSION), 0; }
int cuDeviceGetCount(int *n) { return *n = SET(CARDS), 0; }
int cuDeviceGetAttribute(int *n, int which) { return *n = which == 75 ? 9 : SET(MINOR), 0; }
int cuDevicePrimaryCtxRetain(void) { return held++, 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return held--, 0; }
int cuCtxPushCurrent_v2(void) { return held++, 0; }
int cuCtxPopCurrent_v2(void) { return held--, 0; }
int cuMemAlloc_v2(void **at, size_t bytes) { return take(at, bytes); }
int cuMemFree_v2(void *at) { return drop(at); }
int cuMemAllocHost_v2(void **at, size_t bytes) { return take(at, bytes); }
int cuMemFreeHost(void *at) { return drop(at); }
int cuModuleLoadData(void **at, void *cubin) { return memcmp(cubin, "\\177ELF", 4) ? 200 : take(at, 1); }
int cuModuleUnload(void *at) { return drop(at); }
int cuGraphInstantiateWithFlags(void **at) { return take(at, 1); }
int cuGraphExecDestroy(void *at) { return drop(at); }
int cuGraphLaunch(void) { return SET(LAUNCH); }
int cuMemsetD8Async(void *at, char byte, size_t n) { return memset(at, byte, n), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n) { return memcpy(to, from, n), 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t n) { return memcpy(to, from, n), 0; }
"""
OK, BAD_ARGUMENT, _, _, SIZES_NOT_BUILT, OUT_OF_RANGE, UNKNOWN_WEIGHT, WRONG_COUNT = range(8)


def built_example(cc, folder, options):
    assert main(["export", "mnist", *options.split(), "--format", "so", "-o", f"{folder}/libmodel.so"]) == 0
    linking = ["-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*cc, EXAMPLE, *linking, "-o", "classify"], cwd=folder, check=True)
    needed = subprocess.run(["ldd", folder / "libmodel.so"], capture_output=True, text=True).stdout
    names = [Path(line.split()[0]).name for line in needed.splitlines()]
    assert all(
        name.startswith(("linux-vdso", "ld-", "libc.", "libm.", "libdl.", "libpthread")) for name in names
    )
    return folder / "classify"


def test_the_c_example_classifies_as_numpy_does(cc, target, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"mlp.0.weight": (784, 128), "mlp.0.bias": 128, "mlp.1.weight": (128, 10), "mlp.1.bias": 10}
    weights = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    np.savez(tmp_path / "w.npz", **weights)
    classify = built_example(cc, tmp_path, f"--target {target} --weights {tmp_path}/w.npz")
    x = random.standard_normal((137, 784), "float32")
    done = subprocess.run(classify, input=x.tobytes(), capture_output=True, env=FINDS_DRIVER, check=True)
    w1, b1, w2, b2 = weights.values()
    assert list(map(int, done.stdout.split())) == list((np.maximum(x @ w1 + b1, 0) @ w2 + b2).argmax(1))


def test_a_cuda_library_says_what_is_wrong_with_the_driver_and_frees_all(cc, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    classify = built_example(cc, tmp_path, "--target cuda:sm_90 --precision bf16")
    others = "".join(f"int {name}() {{ return 0; }}\n" for name in DRIVER if f" {name}(" not in FALSE_DRIVER)
    (tmp_path / "driver.c").write_text(FALSE_DRIVER + others)
    subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)

    def outcome(**changes):
        settings = {"VERSION": 13000, "CARDS": 1, "MINOR": 0, "ALLOCATIONS": 99, "LAUNCH": 0} | changes
        variables = {name: str(value) for name, value in settings.items()} | {"LD_LIBRARY_PATH": tmp_path}
        done = subprocess.run(
            classify, input="\0" * 4 * 784 * 40, capture_output=True, text=True, env=variables
        )
        assert done.returncode == ("classify:" in done.stderr)
        return done.stderr

    assert outcome() == "0 held"
    assert all("no NVIDIA driver" in outcome(**change) for change in ({"VERSION": 12080}, {"CARDS": 0}))
    assert "is for sm_90, which no processor here runs" in outcome(MINOR=1)
    assert outcome(LAUNCH=719).endswith("driver failed\n0 held")
    assert all(
        outcome(ALLOCATIONS=count).endswith("no more memory or threads\n0 held") for count in range(12)
    )
    if not ctypes.util.find_library("cuda") and not FINDS_DRIVER:
        assert b"no NVIDIA driver" in subprocess.run(classify, capture_output=True, env={}).stderr


def test_what_is_for_another_card_is_refused_on_this_one(cc, need, tmp_path):
    other = "sm_86" if open_device(need("cuda")).spec.arch == "sm_89" else "sm_89"
    classify = built_example(cc, tmp_path, f"--target cuda:{other}")
    done = subprocess.run(classify, input="", capture_output=True, text=True, env=FINDS_DRIVER)
    assert done.returncode == 1 and f"is for {other}, which no processor here runs" in done.stderr
    assert main(["export", "mnist", "--target", f"cuda:{other}", "-o", f"{tmp_path}/m"]) == 0
    with pytest.raises(gk.DeviceError, match=rf"is for cuda:{other}, but .* is sm_\d+: export it again"):
        gk.load(tmp_path / "m")


def test_vulkan_has_no_library(tmp_path):
    with pytest.raises(gk.InputError, match="only for the CPU and CUDA, not for vulkan"):
        check_library(tmp_path / "libm.so", DeviceSpec("vulkan", "any", "discrete", 16, 1.0, 1e6, 1e7))


def test_a_library_for_hopper_makes_its_tensor_maps(cc, need, tmp_path):
    if open_device(need("cuda")).spec.arch != "sm_90":
        pytest.skip("only Hopper's kernels take them")
    g = gk.Graph()
    g.set_outputs([g.input("x", [512, 1024]) @ g.input("w", [1024, 512])])
    with gk.build_inference_session(g, device="cuda", precision="bf16") as session:
        assert any(code.tensor_maps for code in session.plan().kernels)
        gk.export(session, tmp_path / "libmaps.so", format="so")
    library, model = ctypes.CDLL(str(tmp_path / "libmaps.so")), ctypes.c_void_p()
    # Whole numbers whose sums stay below 256, so that bf16 rounds nothing.
    x, w = np.random.default_rng(0).integers(-1, 2, (2, 512, 1024)).astype("float32")
    y = np.empty((512, 512), "float32")
    assert library.maps_open(ctypes.byref(model), 1) == OK
    assert library.maps_run(model, None, pointers([x, w]), pointers([y])) == OK
    library.maps_close(model)
    np.testing.assert_array_equal(y, x @ w.reshape(1024, 512))


def test_a_library_serves_sizes_and_weights_under_any_names(cc, target, tmp_path):
    g, random = gk.Graph(), np.random.default_rng(0)
    batch, w, table = f"n{HOSTILE}", random.normal(size=(3, 5)), random.normal(size=(9, 3))
    x, ids = g.input(HOSTILE, ["seq", batch, 5]), g.input("ids", [batch], dtype="int32")
    y = g.matmul_bt(x, g.parameter(f"w{HOSTILE}", w.shape, init=w)) * np.array([1.0, 2.0, 3.0])
    rows = g.parameter("table", table.shape, init=table)
    y = g.softmax(y, 0) + g.embedding(ids, rows) + g.embedding(ids * 2, rows)
    g.set_outputs({f"y{HOSTILE}": y, "ids": ids + 1})
    with gk.build_inference_session(g, device=target) as session:
        gk.export(session, tmp_path / "lib9 'é.so.1", sizes={"seq": [2, 4], batch: [1, 8]}, format="so")
    subprocess.run([*cc, "-fsyntax-only", "-x", "c", tmp_path / "9 'é.h"], check=True)
    library, model = ctypes.CDLL(str(tmp_path / "lib9 'é.so.1")), ctypes.c_void_p()

    def call(function, *arguments, gives=ctypes.c_int):
        function = getattr(library, f"model_9_{function}")
        function.restype = gives
        return function(*arguments)

    def run(seq, ids):
        x, ids = random.standard_normal((seq, len(ids), 5), "float32"), np.array(ids, "int32")
        sizes, outputs = (ctypes.c_int64 * 2)(seq, len(ids)), [np.empty((seq, len(ids), 3), "f"), ids * 0]
        status = call("run", model, sizes, pointers([x, ids]), pointers(outputs))
        if status == OK:
            assert call("output_elements", 0, sizes, gives=ctypes.c_int64) == outputs[0].size
            powers = np.exp(x @ w.T * [1, 2, 3])
            np.testing.assert_allclose(
                outputs[0], powers / powers.sum(0) + table[ids] + table[ids * 2], atol=1e-5
            )
            np.testing.assert_array_equal(outputs[1], ids + 1)
        return status

    def set_weight(name, array):
        values = np.ascontiguousarray(array, "float32")
        return call("set_weight", model, name.encode(), values.ctypes, ctypes.c_int64(values.size))

    for kind, index, name in [("size", 1, batch), ("input", 0, HOSTILE), ("output", 0, f"y{HOSTILE}")]:
        assert call(f"{kind}_name", index, gives=ctypes.c_char_p).decode() == name
        assert call(f"{kind}_name", 2, gives=ctypes.c_char_p) is None
    assert call("open", ctypes.byref(model), 0) == BAD_ARGUMENT
    assert call("open", ctypes.byref(model), 2) == OK
    for count in (1, 3, 8, 9, 21):
        assert run(2, np.arange(count) % 5) == run(4, np.arange(count) % 4) == OK
    assert run(3, [0]) == run(2, []) == SIZES_NOT_BUILT
    assert run(2, [0, -1]) == run(2, [0, 5]) == OUT_OF_RANGE
    assert (set_weight("w", w), set_weight("table", w)) == (UNKNOWN_WEIGHT, WRONG_COUNT)
    w, table = w[::-1], table + 1
    assert set_weight(f"w{HOSTILE}", w) == set_weight("table", table) == run(2, [4, 0, 1]) == OK
    call("close", model)


def test_a_library_takes_any_size_up_to_its_bound(cc, target, tmp_path):
    if target == "cpu" and not runs_kept.args[0]:
        write_library(tmp_path / "libbounded.so", *read_module(KEPT_BOUNDED))
    else:
        with gk.build_inference_session(bounded_graph(), device=target) as session:
            gk.export(
                session, tmp_path / "libbounded.so", None, {"batch": 4}, bounds={"seq": [3, 8]}, format="so"
            )
    subprocess.run([*cc, "-fsyntax-only", "-x", "c", tmp_path / "bounded.h"], check=True)
    library = Library(tmp_path / "libbounded.so")
    for seq, rows in itertools.product(range(6, 0, -1), (1, 3, 9)):
        sizes, inputs = {"seq": seq, "batch": rows}, bounded_inputs(seq, rows)
        status, (centred, picked) = library.run(sizes, inputs)
        assert (status, library.problem(sizes)) == (OK, None)
        check_bounded([centred.reshape(-1, rows, 2), picked], inputs)
    inputs = bounded_inputs(2, 1)
    assert library.run({"seq": 2, "batch": 1}, inputs | {"ids": np.int32([2])})[0] == OUT_OF_RANGE
    for seq, rows, problem in [
        *((seq, 1, "'seq' is below 1 or past its bound: .* up to 8") for seq in (9, 0, -1, 2**32 + 2)),
        (7, 1, r"at modules.py:\d+ needs seq to be at most 6"),
        (2, 0, "'batch' must be from 1"),
    ]:
        assert library.run({"seq": seq, "batch": rows}, inputs)[0] == SIZES_NOT_BUILT
        assert re.search(problem, library.problem({"seq": seq, "batch": rows}))
    library.close()


@pytest.mark.parametrize(
    ("file", "header", "name"),
    [("libmnist.so", "mnist.h", "mnist"), ("a-b.v2.so", "a-b.v2.h", "a_b_v2"), ("名.so", "名.h", "model")],
)
def test_a_files_name_gives_the_c_names(file, header, name):
    assert (header_path(Path(file)), prefix(Path(file))) == (Path(header), name)


@runs_kept
def test_a_missing_or_failing_compiler_is_named(tmp_path, monkeypatch):
    contents, values = read_module(KEPT)
    monkeypatch.setenv("CC", shutil.which("false"))
    with pytest.raises(gk.DeviceError, match="false could not make a library for cpu:x86-64"):
        write_library(tmp_path / "libm.so", contents, values)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(gk.DeviceError, match="needs a C compiler, but there is no cc"):
        write_library(tmp_path / "libm.so", contents, values)
    assert os.listdir(tmp_path) == []


@runs_kept
def test_threads_that_share_a_model_get_their_own_rows(cc, tmp_path):
    write_library(tmp_path / "libkept.so", *read_module(KEPT))
    library, model, rows = ctypes.CDLL(str(tmp_path / "libkept.so")), ctypes.c_void_p(), 4096
    assert library.kept_open(ctypes.byref(model), 1) == OK

    def run(value):
        x, ids, y = np.full((rows, 16), value / 8, "f"), np.zeros(rows, "i"), np.zeros((rows, 5), "f")
        assert library.kept_run(model, (ctypes.c_int64 * 1)(rows), pointers([x, ids]), pointers([y])) == OK
        return y

    alone = [run(value) for value in range(4)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, [0, 1, 2, 3] * 25)), alone * 25)
    library.kept_close(model)


@runs_kept
def test_a_child_that_is_forked_amid_a_run_can_run(cc, tmp_path):
    write_library(tmp_path / "libkept.so", *read_module(KEPT))
    forks_amid_runs(RUN_AGAIN, tmp_path / "libkept.so")


def test_only_a_header_that_gradkiln_wrote_is_replaced(cc, need, tmp_path):
    g = gk.Graph()
    g.set_outputs([g.input("x", [2]) + 1])
    with gk.build_inference_session(g, device=need("cpu")) as session:
        for _ in range(2):
            gk.export(session, tmp_path / "libours.so", format="so")
        (tmp_path / "model.h").write_text("int mine;")
        with pytest.raises(gk.DataError, match=r"would replace .*model\.h, which gradkiln did not write"):
            gk.export(session, tmp_path / "libmodel.so", format="so")
        with pytest.raises(gk.DataError, match="cannot write the library"):
            gk.export(session, tmp_path / "a\0b", format="so")
    assert sorted(os.listdir(tmp_path)) == ["libours.so", "model.h", "ours.h"]
    assert (tmp_path / "model.h").read_text() == "int mine;"


def test_a_library_holds_stored_weights_as_they_are(cc, tmp_path):
    random, g = np.random.default_rng(0), gk.Graph()
    a, b = (
        g.parameter(name, shape, random.standard_normal(shape))
        for name, shape in (("a", (7, 33)), ("b", (33, 70)))
    )
    g.set_outputs([g.input("x", [2, 7]) @ a @ b])
    g.freeze("a", "bf16")
    g.freeze("b", "nf4")
    session = gk.build_inference_session(g, device="cpu")
    gk.export(session, tmp_path / "libnarrow.so", format="so")
    library, model = ctypes.CDLL(str(tmp_path / "libnarrow.so")), ctypes.c_void_p()
    x, y = random.standard_normal((2, 7), "float32"), np.zeros((2, 70), "float32")
    given, results = ((ctypes.c_void_p * 1)(each.ctypes.data) for each in (x, y))
    assert library.narrow_open(ctypes.byref(model), 1) == OK
    assert library.narrow_run(model, (ctypes.c_int64 * 1)(2), given, results) == OK
    np.testing.assert_allclose(y, x @ session.read_param("a") @ session.read_param("b"), atol=1e-4)
    library.narrow_message.restype = ctypes.c_char_p
    status = library.narrow_set_weight(model, b"a", ctypes.c_void_p(y.ctypes.data), ctypes.c_int64(7 * 33))
    assert b"stored in fewer bits" in library.narrow_message(status)
    library.narrow_close(model)
