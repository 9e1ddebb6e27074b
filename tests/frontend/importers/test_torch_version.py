"""The oldest PyTorch that works is declared, and an older one is refused."""

import runpy
import tomllib

import pytest

import gradkiln as gk
from gradkiln.frontend.importers import OLDEST_TORCH, require_torch

from support.paths import ROOT


def test_pip_and_the_docs_name_the_same_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == [f"torch>={OLDEST_TORCH}"]
    assert f"PyTorch {OLDEST_TORCH} or later" in (ROOT / "docs/guide/importing.md").read_text()


@pytest.mark.parametrize(
    "use",
    [
        lambda: gk.from_torch(None, None),
        lambda: gk.compile(None, None),
        # The first thing that the back end imports.
        lambda: runpy.run_module("gradkiln.frontend.importers.pytorch.__init__"),
    ],
)
def test_an_older_one_is_refused(use, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(gk.GradkilnError, match=rf"PyTorch {OLDEST_TORCH} or later, but this is 2\.9\.1"):
        use()


def test_a_containers_early_build_of_the_oldest_is_accepted(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch"), "__version__", f"{OLDEST_TORCH}.0a0+b558c98.nv25.11")
    require_torch()
