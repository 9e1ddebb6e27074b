"""What is said of drivers and cards that cannot be used. All but the last test make them up."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

import gradkiln as gk
from gradkiln.backends.cuda import nvrtc, versions
from gradkiln.backends.cuda.runtime import discovery, nccl
from gradkiln.backends.devices import open_device


def test_a_card_that_cuda_13_has_dropped_is_not_usable_though_the_next_is(monkeypatch):
    monkeypatch.setattr(
        discovery, "_specs", lambda: [discovery.spec_for("sm_70", "V100"), discovery.spec_for("sm_75")]
    )
    assert [bool(info.spec) for info in discovery.survey("cuda")] == [False, True]
    with pytest.raises(gk.DeviceError, match=r"cuda:0 is not available: V100 has compute capability 7\.0"):
        discovery.open_device("cuda", 0)
    with pytest.raises(gk.DeviceError, match="the devices are cuda:0, cuda:1"):
        discovery.open_device("cuda", 2)


@pytest.fixture
def machine(monkeypatch):
    """Makes up the versions of a driver that sees no card, and of the bindings."""
    cu = pytest.importorskip("cuda.bindings.driver")

    def make(driver, bindings):
        monkeypatch.setattr(versions, "driver_library", object)
        monkeypatch.setattr(versions, "driver_version", lambda: driver)
        monkeypatch.setattr(cu, "CUDA_VERSION", bindings)
        monkeypatch.setattr(cu, "cuInit", lambda _: (cu.CUresult.CUDA_ERROR_NO_DEVICE,))
        return cu

    return make


@pytest.mark.parametrize(
    ("driver", "bindings", "problem"),
    [
        (13000, 13050, "sees no GPU"),
        (13000, 12090, "sees no GPU"),
        (12040, 12090, "sees no GPU"),
        (12040, 13000, "the driver for 12.4; install gradkiln's `cuda12` extra, or a driver of version 580"),
        (13000, 12060, "older than 12.9; install gradkiln's `cuda` extra"),
        (12020, 12090, "CUDA 12.2; install version 550"),
    ],
)
def test_which_drivers_and_bindings_go_together(machine, driver, bindings, problem):
    machine(driver, bindings)
    (info,) = discovery.survey("cuda")
    assert problem in info.problem and info.absent == (problem == "sees no GPU")


def test_the_bindings_have_the_functions_that_take_edge_data(machine, monkeypatch):
    cu = pytest.importorskip("cuda.bindings.driver")
    from gradkiln.backends.cuda.runtime.driver import as_in_13

    assert "edgeData" in as_in_13("cuGraphAddDependencies").__doc__
    assert "dependencyData" in as_in_13("cuStreamUpdateCaptureDependencies").__doc__
    machine(13000, 12090)
    monkeypatch.setattr(cu, "cuGraphAddDependencies_v2", print, raising=False)
    assert as_in_13("cuGraphAddDependencies") is print


@pytest.mark.skipif(sys.platform == "win32", reason="its libraries have other names")
def test_the_compiler_is_never_newer_than_the_driver(monkeypatch, tmp_path):
    files = [tmp_path / "cu13/lib/libnvrtc.so.13", tmp_path / "cuda_nvrtc/lib/libnvrtc.so.12"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    wheels = SimpleNamespace(submodule_search_locations=[tmp_path])
    monkeypatch.setattr(nvrtc.importlib.util, "find_spec", lambda name: wheels)
    for driver, wanted in [(0, files), (13020, files), (12080, files[1:])]:
        monkeypatch.setattr(versions, "driver_version", lambda driver=driver: driver)
        assert [path for path in nvrtc._places(versions.newest_cuda()) if path.is_absolute()] == wanted


def test_a_second_nccl_wheel_is_never_advised(monkeypatch, tmp_path):
    (tmp_path / "nvidia_nccl_cu12-2.26.2.dist-info").mkdir()
    (tmp_path / "nvidia_nccl_cu12-2.26.2.dist-info/METADATA").write_text("Name: nvidia-nccl-cu12")
    monkeypatch.syspath_prepend(tmp_path)
    assert nccl._install() == "pip install nvidia-nccl-cu12"


def _allocate():
    open_device("cuda").allocate(4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_to_spawn(need):
    open_device(need("cuda"))
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(gk.DeviceError, match="spawn method"):
        pool.submit(_allocate).result()
