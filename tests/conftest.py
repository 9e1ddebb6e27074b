import contextlib
import dataclasses
import functools
import logging
import os

import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device, survey
from gradkiln.backends.vulkan import glslang
from gradkiln.train.engine import trace

from support import cuda_emulator as emulator
from support.paths import TESTS

BACKENDS = os.environ.get("GRADKILN_TEST_DEVICES", "cpu,vulkan,cuda").split(",")
REQUIRED = os.environ.get("GRADKILN_TEST_REQUIRE", "").split(",")
# An architecture, such as sm_80, to emulate for every test that needs CUDA.
EMULATED = os.environ.get("GRADKILN_TEST_EMULATE")

# Builds, here and in child processes, must not depend on what this machine has been tuned to.
os.environ["GRADKILN_TUNING"] = "off"
# Nor on what an earlier test, or the user, has built. The tests of the cache give it a folder of their own.
os.environ["GRADKILN_CACHE"] = "off"
# With more threads, which of PyTorch's repeated writes stays is a race. Workers would compete for cores, too.
os.environ["OMP_NUM_THREADS"] = "1"
# Child processes import support/ and programs/ as the tests do.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))


@functools.cache
def _problem(backend):
    first = survey(backend)[0]
    return None if first.spec else first.problem


def _need(backend):
    if backend == "cuda" and EMULATED and backend in BACKENDS:
        return _emulate(EMULATED)
    problem = _problem(backend) if backend in BACKENDS else "left out by GRADKILN_TEST_DEVICES"
    if problem:
        (pytest.fail if backend in REQUIRED else pytest.skip)(f"no {backend} device: {problem}")
    return backend


_until_the_test_ends = contextlib.ExitStack()


def _emulate(arch):
    if emulator.PROBLEM:
        (pytest.fail if "cc" in REQUIRED else pytest.skip)(f"no CUDA emulator: {emulator.PROBLEM}")
    _until_the_test_ends.enter_context(emulator.emulated(arch))
    return "cuda"


def _lacks_a_card():
    """Whoever names the devices wants real ones."""
    return "GRADKILN_TEST_DEVICES" not in os.environ and "cuda" not in REQUIRED and _problem("cuda")


def pytest_configure():
    if EMULATED and "cuda" in REQUIRED:
        raise pytest.UsageError("GRADKILN_TEST_REQUIRE asks for a card, and GRADKILN_TEST_EMULATE for none")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Other libraries log what a damaged file holds, and a worker cannot send a lone surrogate."""
    report = yield
    report.sections = [(name, text.encode(errors="replace").decode()) for name, text in report.sections]
    return report


def pytest_terminal_summary(terminalreporter):
    if EMULATED or _lacks_a_card():
        terminalreporter.line(f"Any CUDA kernels ran on an emulated {EMULATED or 'sm_90'}, not on a card.")


@pytest.fixture(params=BACKENDS)
def device(request):
    """The name of each device present, in turn."""
    return _need(request.param)


@pytest.fixture
def any_device():
    """One device's name, for tests of what does not depend on the back end."""
    return _need(BACKENDS[0])


@pytest.fixture(scope="session")
def need():
    """`need("vulkan")` skips the test, with the reason, where that device is missing."""
    return _need


@pytest.fixture
def card(monkeypatch):
    """PyTorch's CUDA device, on which it computes in full float32."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or EMULATED:
        pytest.skip("PyTorch has no CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device(_need("cuda"))


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """Each device that can work in PyTorch's memory, in turn. Tensors are made there by default."""
    if request.param == "cpu":
        yield pytest.importorskip("torch").device(_need("cpu"))
    else:
        with request.getfixturevalue("card") as card:
            yield card


@pytest.fixture
def emulate():
    """`emulate("sm_90")` makes "cuda" the emulator for this test, even where there is a card."""
    return _emulate


@pytest.fixture
def need_or_emulate():
    """As `need`, but on a machine without a card "cuda" is the emulator."""
    return lambda backend: (
        _emulate(EMULATED or "sm_90") if backend == "cuda" and _lacks_a_card() else _need(backend)
    )


@pytest.fixture(autouse=True)
def nothing_is_left():
    with _until_the_test_ends:
        yield
    trace.switch(None)
    logging.getLogger("gradkiln").setLevel(logging.NOTSET)


@pytest.fixture
def user_cache(tmp_path, monkeypatch):
    """Turns the cache on, for child processes too, and gives the folder of its entries."""
    monkeypatch.setenv("GRADKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled"


@pytest.fixture(scope="session")
def plan_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


@pytest.fixture
def build(plan_folder):
    """`build_session` through one cache file for each graph and device, so that tests share compilations."""
    from gradkiln.frontend.analysis.graph_digest import fingerprint

    def cached(graph, device, **keywords):
        name = hash((device, open_device(device).spec, *fingerprint(graph).values()))
        return gk.build_session_cached(graph, plan_folder / f"{name}.plans", device=device, **keywords)

    return cached


@pytest.fixture
def gpu_like(any_device, monkeypatch):
    """A device that asks for many steps in a submission and runs branches side by side."""
    device = open_device(any_device)
    monkeypatch.setattr(device, "burst", 256)
    monkeypatch.setattr(device, "spec", dataclasses.replace(device.spec, branches=True))
    return any_device


@pytest.fixture
def submissions(any_device, monkeypatch):
    """The number of calls in each replay that the device is handed."""
    device, sizes = open_device(any_device), []
    record = device.record

    def counting(calls):
        replay = record(calls)
        return lambda: (sizes.append(len(calls)), replay())

    monkeypatch.setattr(device, "record", counting)
    return sizes


@pytest.fixture
def spirv(monkeypatch):
    """Makes "vulkan" the route without wgpu, and gives its device."""
    if not glslang.library_path():
        (pytest.fail if "spirv" in REQUIRED else pytest.skip)("no glslang: install the vulkan extra")
    monkeypatch.setenv(glslang.VARIABLE, "spirv")
    return open_device(_need("vulkan"))


@pytest.fixture
def matrices(spirv):
    """As `spirv`, where the device has cooperative matrices."""
    if not spirv.spec.matrices:
        problem = f"{spirv.spec.name} has no cooperative matrices; lavapipe has them from Mesa 26 on"
        (pytest.fail if "matrices" in REQUIRED else pytest.skip)(problem)
    return spirv


@pytest.fixture
def wgpu(monkeypatch):
    """Makes "vulkan" the route through wgpu, and gives its device."""
    monkeypatch.setenv(glslang.VARIABLE, "wgpu")
    return open_device(_need("vulkan"))


@pytest.fixture(params=["spirv", "wgpu"])
def route(request):
    """Each of those two in turn."""
    return request.getfixturevalue(request.param)
