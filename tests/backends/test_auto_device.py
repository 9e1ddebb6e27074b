"""What `auto` says on made-up machines whose GPU it cannot use."""

import sys

import pytest

from gradkiln.backends import devices
from gradkiln.backends.cuda import versions
from gradkiln.backends.cuda.runtime import discovery as cuda
from gradkiln.backends.runtime import DeviceInfo
from gradkiln.backends.shaders import discovery as vulkan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have no device files")

SPEC = cuda.spec_for("sm_90")


@pytest.fixture(autouse=True)
def dev(monkeypatch, tmp_path):
    """The /dev of a machine with no GPU, driver or loader."""
    for module, name in [(vulkan, "DEVICE_FILES"), (vulkan, "GPU_FILES")]:
        moved = [each.replace("/dev", str(tmp_path)) for each in getattr(module, name)]
        monkeypatch.setattr(module, name, moved)
    monkeypatch.setattr(cuda, "_CARD_FILES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setattr(versions, "driver_library", lambda: None)
    monkeypatch.setitem(vulkan.LOADERS, "linux", "libabsent-loader.so")
    devices._warn_once.cache_clear()
    (tmp_path / "dri").mkdir()
    return tmp_path


def test_a_machine_without_a_gpu_gets_no_warning(dev, caplog):
    assert devices.best_present() == "cpu"
    (dev / "dri/card0").touch()
    assert devices.best_present() == "cpu"
    assert not caplog.records


def test_missing_bindings_are_named_once(monkeypatch, caplog):
    monkeypatch.setattr(versions, "driver_version", lambda: 13000)
    monkeypatch.setitem(sys.modules, "gradkiln.backends.cuda.runtime.driver", None)
    assert devices.best_present() == devices.best_present() == "cpu"
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "install gradkiln's `cuda` extra" in warning.message


@pytest.mark.parametrize(("file", "remedy"), [("nvidia0", "version 580"), ("dri/renderD128", "libvulkan1")])
def test_a_gpu_without_its_libraries(dev, caplog, file, remedy):
    (dev / file).touch()
    assert devices.best_present() == "cpu"
    assert remedy in caplog.text and "Metal" not in caplog.text


def test_a_gpu_that_vulkan_does_not_see(dev, monkeypatch, caplog):
    (dev / "dri/renderD128").touch()
    real = devices.survey
    software = [DeviceInfo("vulkan:0", SPEC, software=True)]
    monkeypatch.setattr(devices, "survey", lambda backend: software if backend == "vulkan" else real(backend))
    assert devices.best_present() == "cpu"
    assert "install your GPU's Vulkan driver" in caplog.text


@pytest.mark.parametrize("old_first", [True, False])
def test_an_old_card_is_named_only_if_it_is_passed_over(monkeypatch, caplog, old_first):
    cards = [cuda.spec_for("sm_70", "V100"), SPEC]
    monkeypatch.setattr(cuda, "_specs", lambda: cards if old_first else cards[::-1])
    assert devices.best_present() == ("cuda:1" if old_first else "cuda:0")
    assert ("V100 has compute capability 7.0" in caplog.text) == old_first
