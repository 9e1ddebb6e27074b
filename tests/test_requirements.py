"""What pip is asked for on machines that the tests do not run on."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def required(extra, platform):
    found = {}
    for each in map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"][extra]]):
        if each.name == "gradkiln":
            for inner in each.extras:
                found |= required(inner, platform)
        elif not each.marker or each.marker.evaluate({"sys_platform": platform}):
            found[each.name] = each.specifier
    return found


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_macos_is_asked_for_none_of_nvidias_wheels(extra):
    assert not [name for name in required(extra, "darwin") if name.startswith(("cuda", "nvidia"))]


def test_the_cuda_extra_admits_what_pytorch_pins_and_brings_no_nccl():
    found = required("dev", "linux")
    assert all(version in found["cuda-bindings"] for version in ("12.9.4", "13.0.3"))
    assert all(version in found["nvidia-cuda-nvrtc"] for version in ("13.0.88", "13.2.78"))
    assert not [name for name in found if "nccl" in name]


def test_numpy_has_the_dlpack_keywords():
    assert "2.0.2" not in required("dev", "linux")["numpy"]
