"""What depends on knowing which files are gradkiln's own: the plan cache's key, and the user's line."""

import sys
import tomllib
from pathlib import Path

import pytest

import gradkiln as gk
from gradkiln.ir.support import source_tree
from gradkiln.train.build import toolchain

from support.paths import ROOT

PACKAGED = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
FOLDERS = [Path(*name.split(".")[1:]) for name in PACKAGED if name != "gradkiln"]


def test_the_source_digest_covers_every_packaged_file(monkeypatch):
    read, real = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path.resolve()) or real(path))
    before = toolchain._source_digest.__wrapped__()
    wanted = {
        path.resolve()
        for folder in FOLDERS
        for kind in ("*.py", "*.egg", "*.c", "*.in")
        for path in (ROOT / folder).glob(kind)
    }
    assert len(wanted) > 100 and not wanted - read

    monkeypatch.setattr(Path, "read_bytes", lambda path: real(path) + b"\n" * (path.name == "fusion.egg"))
    assert toolchain._source_digest.__wrapped__() != before


@pytest.mark.parametrize("package", sorted({folder.parts[0] for folder in FOLDERS}))
def test_the_users_line_is_found_through_every_package(package):
    inside = compile(
        "g.input('x', [2]) @ g.input('y', [3, 3])", source_tree.ROOT / package / "any.py", "eval"
    )
    with pytest.raises(gk.ShapeError) as caught:
        line = sys._getframe().f_lineno + 1
        eval(inside, {"g": gk.Graph()})
    assert f"at test_source_tree.py:{line}:" in str(caught.value)
