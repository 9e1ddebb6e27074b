import json
import subprocess
import sys

import pytest

from gradkiln.backends.runtime import DeviceInfo
from gradkiln.cli import devices, main
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.support.errors import DeviceError
from gradkiln.ir.support.version import __version__

LAVAPIPE = DeviceSpec(
    "vulkan", "llvmpipe", "software", 4, 1, 1, 1, max_buffer_bytes=2**27, max_iterations=65535
)
MACHINE = {
    "cuda": [DeviceInfo("cuda", problem="no driver: install one")],
    "vulkan": [DeviceInfo("vulkan:0", LAVAPIPE, software=True)],
    "metal": [DeviceInfo("metal", problem="only on macOS")],
    "cpu": [DeviceInfo("cpu", DeviceSpec("cpu", "a processor", "avx2", 2, 1, 1, 1))],
}


def test_devices_shows_limits_and_reasons(monkeypatch, capsys):
    monkeypatch.setattr(devices, "survey", MACHINE.get)
    assert main(["devices"]) == 0
    printed = capsys.readouterr().out
    for expected in ("not usable: no driver: install one", "auto never picks it", "128 MiB", "65,535"):
        assert expected in printed
    assert "a processor (avx2; auto picks it)" in printed


def test_devices_as_json_on_this_machine(capsys):
    assert main(["devices", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["devices"]
    assert {entry["name"].split(":")[0] for entry in listed} == set(MACHINE)
    assert all(entry["spec"] if entry["usable"] else entry["problem"] for entry in listed)


def test_an_error_is_one_line_and_a_failure(monkeypatch, capsys):
    def survey(backend):
        raise DeviceError("the driver\n  fell over")

    monkeypatch.setattr(devices, "survey", survey)
    assert main(["devices"]) == 1
    assert capsys.readouterr().err == "gradkiln: DeviceError: the driver fell over\n"


@pytest.mark.parametrize("argv", [[], ["unknown"], ["devices", "--unknown"]])
def test_wrong_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: gradkiln" in capsys.readouterr().err


def test_version_as_a_module():
    done = subprocess.run([sys.executable, "-m", "gradkiln", "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"gradkiln {__version__}\n")
