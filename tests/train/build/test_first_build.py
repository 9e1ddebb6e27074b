"""The first build of a process, which imports the compiler."""

import functools
import subprocess
import sys
import threading

import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.passes.context import PassContext
from gradkiln.train.build.compiler import compile_ir

from support.paths import TESTS
from support.train import Twin, close, samples

SCRIPT = """
import signal, sys
import gradkiln as gk
from support.train import regression, samples

class Interrupter:
    names = {"tvm_ffi.container", "tvm.runtime.vm", "egglog", "wgpu.resources"}

    def find_spec(self, name, *_):
        if name in self.names:
            self.names.remove(name)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
for stopped in range(5):
    try:
        session = gk.build_session(regression(), device=sys.argv[1])
        break
    except KeyboardInterrupt:
        pass
session.step(samples())
print(stopped, session.read_loss())
"""


def test_an_interrupt_while_the_compiler_is_imported_leaves_it_usable(any_device, request):
    command = [sys.executable, "-c", SCRIPT, any_device]
    done = subprocess.run(
        command, cwd=request.path.parent.parent, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    stopped, loss = done.stdout.split()
    assert int(stopped) >= 3
    close(float(loss), Twin().step(samples()))


def test_tvm_never_calls_back_where_an_interrupt_can_land():
    """One that is raised in a callback comes out as a RuntimeError, or corrupts the heap."""
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    g, calls = gk.Graph(), set()
    g.set_outputs([g.softplus(g.gelu(g.input("x", [8, 5])))])

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("_given_type", "header_generator"):
            calls.add((frame.f_code.co_name, threading.current_thread() is caller))

    caller = threading.current_thread()
    threading.setprofile(note)
    sys.setprofile(note)
    try:
        module = functools.partial(lower, g, sizes={}, training=False, outputs=[0])
        compile_ir(module, PassContext(spec_for("sm_90")), "run")
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert calls == {("header_generator", False)}


CLOSING = """
import gc, sys
import gradkiln as gk
from gradkiln.backends.runtime import Memory
from support.train import regression, samples

with gk.build_session(regression(), device=sys.argv[1]) as session:
    session.step(samples())
gc.collect()
print(sum(type(each) is Memory for each in gc.get_objects()))
"""


def test_the_first_session_is_freed_like_any_other(any_device):
    command, here = [sys.executable, "-c", CLOSING, any_device], TESTS
    assert subprocess.run(command, cwd=here, check=True, capture_output=True, text=True).stdout == "0\n"


LATE = """
import sys, threading
import numpy as np
import gradkiln as gk

g, feed = gk.Graph(), {"x": np.ones((2048, 1024), "float32")}
g.set_outputs([g.sum(g.input("x", (2048, 1024)))])
session = gk.build_inference_session(g, device=sys.argv[1])
session.run(feed)

def serve():
    threading.main_thread().join()
    print(*session.run(feed))

threading.Thread(target=serve).start()
"""


def test_a_thread_can_upload_much_after_the_main_one_has_ended(device):
    done = subprocess.run([sys.executable, "-c", LATE, device], capture_output=True, text=True, timeout=120)
    assert done.stdout and float(done.stdout) == 2**21, done.stderr


HALVES = """
import sys
from gradkiln.ir.support.imports import import_compiler

import_compiler()
assert "ml_dtypes" not in sys.modules
import tvm

print(tvm.runtime.empty([2], "bfloat16").numpy().dtype)
"""


def test_tvm_still_converts_halves_though_their_package_is_imported_late():
    done = subprocess.run([sys.executable, "-c", HALVES], capture_output=True, text=True, timeout=120)
    assert done.stdout == "bfloat16\n", done.stderr
