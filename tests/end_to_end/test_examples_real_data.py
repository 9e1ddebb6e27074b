import codecs
import gzip
import importlib
import re
import struct
import sys
import zlib

import numpy as np
import pytest

import gradkiln as gk

from support.paths import EXAMPLES


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run_example(example, monkeypatch, capsys, any_device):
    def run(name, path, flags, *more):
        arguments = [name, path, "--device", any_device, *flags.split(), *more]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        example(name).main()
        printed = capsys.readouterr().out
        return printed, [float(loss) for loss in re.findall(r"loss (\S+)", printed)]

    return run


@pytest.fixture
def bars(tmp_path):
    """A folder of images in which the class decides which two rows are lit."""
    labels = (np.arange(100) % 10).astype("u1")
    images = (255 * (np.arange(784) // 56 == labels[:, None])).astype("u1")
    for prefix in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, 100, 28, 28)
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, 100)
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return tmp_path


def read_png(data):
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    chunks, at = {}, 8
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        assert zlib.crc32(data[at + 4 : end]) == int.from_bytes(data[end : end + 4])
        chunks[data[at + 4 : at + 8]], at = data[at + 8 : end], end + 4
    assert list(chunks) == [b"IHDR", b"IDAT", b"IEND"]
    width, height = struct.unpack(">2I", chunks[b"IHDR"][:8])
    return np.frombuffer(zlib.decompress(chunks[b"IDAT"]), "u1").reshape(height, width + 1)[:, 1:]


def test_the_convnet_learns_where_the_bar_is(run_example, bars):
    printed, losses = run_example("convnet", bars, "--width 2 --epochs 6 --batch 10")
    assert losses[-1] < losses[0] / 4
    assert "test accuracy 100.00%" in printed


def test_the_gpt_learns_a_cycle(run_example, tmp_path):
    (tmp_path / "text").write_bytes("abcdéf\r\n".encode("latin-1") * 20)
    flags = "--steps 120 --batch 4 --context 8 --layers 1 --heads 1 --lr 0.02 --length 21"
    printed, losses = run_example("chargpt", tmp_path / "text", flags)
    assert losses[-1] < 0.05
    assert "abcdéf\nabcdéf\n" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_text_reads_the_same_in_any_encoding(example, tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau\rlait\n".encode(encoding))
    assert example("chargpt").read_text(tmp_path / "text") == "café\nau\nlait\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "cannot read"), (codecs.BOM_UTF8, "0 characters"), (gzip.compress(b"a", mtime=0), "not a text")],
)
def test_a_file_that_cannot_be_learnt_is_refused(run_example, tmp_path, data, message):
    if data:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(gk.DataError, match=message):
        run_example("chargpt", tmp_path / "text", "")


def test_diffusion_learns_and_saves_a_picture(run_example, bars):
    flags = "--steps 30 --batch 2 --limit 20 --widths 8 --lr 0.01 --columns 2 --sampling-steps 3 --output"
    _, losses = run_example("unet_diffusion", bars, flags, bars / "samples.png")
    assert losses[-1] < 0.7 * losses[0]
    picture = read_png((bars / "samples.png").read_bytes())
    assert picture.shape == (56, 56) and picture.std() > 0
    assert picture.mean() < 100  # the images are mostly black, and noise is grey


def test_the_grid_is_filled_row_by_row(example):
    images = np.array([-1, -0.6, 0.6, 1]).repeat(784)
    picture = read_png(example("unet_diffusion").png_grid(images, 2))
    np.testing.assert_array_equal(picture, np.kron([[0, 51], [204, 255]], np.ones((28, 28))))
