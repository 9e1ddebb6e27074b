"""What is said of drivers and cards that cannot be used. All but the last test make them up."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import gradkiln as gk
from gradkiln.backends.cuda import runtime
from gradkiln.backends.devices import open_device


def test_a_card_that_cuda_13_has_dropped_is_not_usable_though_the_next_is(monkeypatch):
    monkeypatch.setattr(
        runtime, "_specs", lambda: [runtime.spec_for("sm_70", "V100"), runtime.spec_for("sm_75")]
    )
    assert [bool(info.spec) for info in runtime.survey("cuda")] == [False, True]
    with pytest.raises(gk.DeviceError, match=r"cuda:0 is not available: V100 has compute capability 7\.0"):
        runtime.open_device("cuda", 0)
    with pytest.raises(gk.DeviceError, match="the devices are cuda:0, cuda:1"):
        runtime.open_device("cuda", 2)


def test_bindings_for_cuda_12_are_not_used(monkeypatch):
    cu = pytest.importorskip("cuda.bindings.driver")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(cu, "CUDA_VERSION", 12090)
    assert (
        runtime.survey("cuda")[0].problem == "cuda-bindings is for CUDA 12; install gradkiln's `cuda` extra"
    )


def _allocate():
    open_device("cuda").allocate(4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_to_spawn(need):
    open_device(need("cuda"))
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(gk.DeviceError, match="spawn method"):
        pool.submit(_allocate).result()
