import sys

import pytest

from gradkiln.backends import devices
from gradkiln.backends.runtime import DeviceInfo
from gradkiln.backends.shaders import discovery
from gradkiln.backends.table import back_end_of
from gradkiln.backends.vulkan import glslang
from gradkiln.ir.support.errors import DeviceError

from support.shaders import run_python


def test_an_adapter_that_is_not_there(route):
    with pytest.raises(DeviceError, match=r"no vulkan:99; present: vulkan:0"):
        devices.open_device("vulkan:99")


def test_no_loader(route, monkeypatch):
    monkeypatch.setitem(discovery.LOADERS, sys.platform, "libabsent-loader.so")
    with pytest.raises(DeviceError, match=r"Vulkan loader .* is missing"):
        back_end_of(route.spec).runtime().open_device("vulkan", 0)


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal is present")
def test_metal_needs_macos():
    with pytest.raises(DeviceError, match="only on macOS"):
        devices.open_device("metal")


def test_no_adapter(route, tmp_path):
    absent = str(tmp_path / "absent.json")
    source = "from gradkiln.backends.devices import open_device; open_device('vulkan')"
    done = run_python(source, VK_DRIVER_FILES=absent, VK_ICD_FILENAMES=absent)
    assert done.returncode == 1
    assert "DeviceError: vulkan:0 cannot be used: no Vulkan adapter was found" in done.stderr


def test_auto_never_picks_a_software_adapter(route, monkeypatch):
    software = [DeviceInfo("vulkan:0", route.spec, software=True)]
    monkeypatch.setattr(devices, "survey", lambda backend: software if backend == "vulkan" else [])
    monkeypatch.setattr(discovery, "may_have_hardware", lambda: True)
    assert devices.best_present() == "cpu"
    software.append(DeviceInfo("vulkan:1", route.spec))
    assert devices.best_present() == "vulkan:1"
    assert back_end_of(route.spec).runtime().survey("vulkan")[0].software == ("llvmpipe" in route.spec.name)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no device files")
def test_auto_looks_for_adapters_only_where_a_gpu_could_be(monkeypatch, tmp_path):
    surveyed = []
    monkeypatch.setattr(devices, "survey", lambda backend: surveyed.append(backend) or [])
    monkeypatch.setattr(discovery, "DEVICE_FILES", (str(tmp_path / "render*"),))
    devices.best_present()
    assert "vulkan" not in surveyed
    (tmp_path / "renderD128").touch()
    devices.best_present()
    assert "vulkan" in surveyed


def test_the_route_follows_the_extra_unless_it_is_named(spirv, monkeypatch):
    monkeypatch.delenv(glslang.VARIABLE)
    assert devices.open_device("vulkan") is spirv
    monkeypatch.setattr(glslang, "library_path", lambda: None)
    assert not devices.open_device("vulkan").spec.spirv
    assert devices.name_of(spirv) == devices.name_of(devices.open_device("vulkan")) == "vulkan:0"
    monkeypatch.setenv(glslang.VARIABLE, "opengl")
    with pytest.raises(DeviceError, match="must be spirv or wgpu"):
        devices.open_device("vulkan")
