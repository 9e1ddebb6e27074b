import re
import runpy
import struct
import sys

import numpy as np
import pytest

from support.paths import EXAMPLES


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr().out
        return printed, [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    return run


def test_diffusion_learns(run_example, any_device):
    printed, losses = run_example(
        "diffusion.py", "--device", any_device, "--optimizer", "adam", "--epochs", 2
    )
    assert "534,032" in printed and "samples per second" in printed
    assert int(re.search(r"dispatches +(\d+)", printed)[1]) <= 16
    assert losses[1] < losses[0] - 0.005


def test_mnist_learns_which_stripe_is_lit(run_example, any_device, tmp_path):
    labels = (np.arange(400) % 10).astype("u1")
    images = (255 * (np.arange(784) % 10 == labels[:, None])).astype("u1")
    for prefix in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, 400, 28, 28)
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 400) + labels.tobytes()
        )
    printed, losses = run_example("mnist.py", tmp_path, "--device", any_device, "--limit", 320)
    assert len(losses) == 10 and losses == sorted(losses, reverse=True)
    assert "test accuracy 100.00%" in printed
    with pytest.raises(SystemExit, match="DataError: cannot read"):
        run_example("mnist.py", tmp_path / "absent")


def test_an_lstm_learns_a_text(run_example, any_device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    (tmp_path / "text").write_text("a stitch in time saves nine. " * 30)
    sizes = "--steps", 150, "--context", 12, "--layers", 1, "--width", 24, "--lr", 0.03, "--length", 60
    printed, losses = run_example("char_recurrent.py", tmp_path / "text", "--device", any_device, *sizes)
    assert losses[-1] < 0.3 and "in time saves" in printed


def test_the_gan_finds_the_ring(run_example, any_device):
    printed, _ = run_example("gan.py", "--device", any_device, "--steps", 1500)
    radius, spread = map(float, re.search(r"radius (\S+) \+- (\S+);", printed).groups())
    assert abs(radius - 2) < 0.3 and spread < 0.4
