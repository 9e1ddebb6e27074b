import subprocess
import sys

import pytest

from gradkiln.backends import compile_launches, launch_source
from gradkiln.backends.cuda import nvrtc
from gradkiln.backends.cuda.runtime.discovery import spec_for, survey
from gradkiln.backends.devices import open_device
from gradkiln.ir.support.errors import CompileError, DeviceError

from support.kernel_cases import GROUPS, cases
from support.kernels import case
from support.paths import TESTS

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


@pytest.mark.parametrize("group", GROUPS)
def test_every_kernel_compiles_without_a_gpu(group):
    launches = [each.launch for each in cases(group)]
    binaries, codes = compile_launches(launches, spec_for("sm_90"))
    assert len(codes) == len(launches)
    assert all(code.name.encode() in binaries[code.binary] for code in codes)


@pytest.mark.parametrize("sums_halves", [True, False])
def test_functions_are_approximated_only_where_every_result_rounds_them(sums_halves):
    def build(b, x):
        exact = b.emit("erf", x)
        half = b.cast(exact, "bfloat16")
        return half, b.emit("sum", b.cast(half, "float32") if sums_halves else exact, axes=(1,))

    source = launch_source(case("erf", build, (4, 64)).launch, spec_for("sm_90"), {})
    assert ("coarse_erf" in source.partition("__global__")[2]) == sums_halves


def test_the_source_that_is_shown_compiles_though_its_operator_is_named_like_a_builtin():
    launch = case("max", lambda b, x: b.emit("max", x, axes=(1,)), (5, 67)).launch
    source = launch_source(launch, spec_for("sm_90"))
    assert " max(" not in source.partition("__global__")[2].partition("\n")[0]
    assert nvrtc.compile_cubin(source, "sm_90").startswith(b"\x7fELF")


def test_cards_without_overlapped_launches_compile():
    binaries, _ = compile_launches([cases("matmul")[0].launch], spec_for("sm_75"))
    assert binaries[0].startswith(b"\x7fELF")


LATE = """
import threading
from support.kernel_cases import cases
from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.runtime import discovery

def build(launch):
    threading.main_thread().join()
    print(len(codegen.compile_launches([launch], discovery.spec_for("sm_90"))[0]))

threading.Thread(target=build, args=[cases("matmul")[0].launch]).start()
"""


def test_a_thread_can_compile_after_the_main_one_has_ended():
    command, here = [sys.executable, "-c", LATE], TESTS
    done = subprocess.run(command, cwd=here, capture_output=True, text=True, timeout=120)
    assert done.stdout == "1\n", done.stderr


def test_compiler_failures_say_why():
    with pytest.raises(DeviceError, match="cannot compile for sm_35; it knows sm_75, sm_80"):
        nvrtc.compile_cubin("", "sm_35")
    with pytest.raises(CompileError, match="nonsense"):
        nvrtc.compile_cubin("nonsense x;", "sm_90")


def test_a_missing_device_is_named_and_never_swapped():
    with pytest.raises(DeviceError, match="cuda:99 is not available") as caught:
        open_device("cuda:99")
    assert (survey("cuda")[0].problem or "cuda:0") in str(caught.value)
