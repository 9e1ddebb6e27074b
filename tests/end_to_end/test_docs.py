"""Runs the code blocks of each page in order, in one folder and with one set of names.

What a block takes for granted is in support/docs.py. What cannot run here is listed below, with the reason.
"""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from gradkiln import cli

from support.docs import NEEDS, PAGES, ROOT, blocks, usual

# Made in every block before it runs, to keep it short and on this machine.
SHRUNK = {
    r'budget="60s"': 'budget="0.01s"',
    r"(?m)^(gradkiln tune .*)": r"\1 --budget 0.01s",
    r"(?m)^(gradkiln profile .*)": r"\1 --seconds 0.01",
    r"warmup=500": "warmup=5",
    # Graphviz, which draws them, may be absent.
    r"(--picture \S+)\.(svg|png)": r"\1.dot",
    r" --device (cuda|vulkan)": "",
    r"LlamaConfig\(layers=4\)": "LlamaConfig(97, layers=1, width=36, hidden=8)",
    r"/usr/share/datasets/fashion-mnist": ".",
}


def _has_targets(words):
    assert all(
        re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE) for target in words[1:]
    )


def _installs_what_we_need(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    known = [*project["dependencies"], *(each for extra in extras.values() for each in extra)]
    for word in (word for word in words[2:] if not word.startswith("-")):
        if word.startswith("."):
            assert set(re.findall(r"\w+", word)) <= extras.keys()
        else:
            assert word in known or word in (re.match(r"[\w-]+", each)[0] for each in known)


def _parses(words):
    """The script runs as far as accepting these arguments."""
    parse = argparse.ArgumentParser.parse_args

    def stop(parser):
        parse(parser)
        raise StopIteration

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        if words[1] == "-m":
            patch.setattr(sys, "argv", words[2:])
            patch.delitem(sys.modules, words[2], raising=False)
            runpy.run_module(words[2], run_name="__main__")
        else:
            patch.setattr(sys, "argv", words[1:])
            patch.syspath_prepend((ROOT / words[1]).parent)
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")


def _is_shell(words):
    subprocess.run(["bash", "-nc", shlex.join(words)], check=True)


# A pattern for the command, why it is not run, and what is checked instead.
NOT_RUN = [
    (r"make ", "it makes an environment, and CI runs the tests by it", _has_targets),
    (r"pip install ", "it needs a package index", _installs_what_we_need),
    (r"srun ", "it needs a Slurm cluster", _is_shell),
    (r"compute-sanitizer ", "it needs a card and the CUDA toolkit", _is_shell),
    (r"zcat /usr/share/dictd/", "it needs a system package", _is_shell),
    (r"python examples/", "it takes minutes or downloads; other tests run each on tiny data", _parses),
    (r"python -m (benchmarks|support|tests)\.", "it takes minutes", _parses),
]

# Blocks that show output or a diagram, by a piece of their text, with the file that must hold that piece.
SHOWN = {
    "split_reductions": "passes/pipeline.py",
    "; auto never picks it": "cli/devices.py",
    " cannot be imported:": "frontend/importers/common/refusals.py",
    "samples/s": "train/learner/reports/summary.py",
    "mixes its rows": "frontend/analysis/rows/independent_rows.py",
    "past its bound of": "deploy/module/routes.py",
    "needs equal inner sizes": "frontend/operators/matmul.py",
    "the first NaN comes from": "tools/check/comparison.py",
    "bits that integers": "frontend/analysis/graph_info.py",
    "nothing hides later ones": "frontend/generation/masking.py",
    "a check failed": "frontend/importers/pytorch/branches.py",
    "[0======": None,
}


def _run_command(line, patch):
    words, settings = shlex.split(line, comments=True), {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        settings.update([words.pop(0).split("=", 1)])
    if not words:
        return
    for pattern, _, check in NOT_RUN:
        if re.match(pattern, " ".join(words)):
            return check(words)
    with patch.context() as local:
        for name, value in settings.items():
            local.setenv(name, value)
        if words[0] == "gradkiln":
            assert cli.main(words[1:]) == 0
        # GRADKILN_TRACE is read on import.
        elif words[0] == "python" and "GRADKILN_TRACE" not in settings:
            runpy.run_path(words[1], run_name="__main__")
        else:
            local.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
            if "/" not in words[0] and not shutil.which(words[0]):
                pytest.skip(f"there is no {words[0]}")
            subprocess.run(["bash", "-c", line], check=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_every_block_runs(page, need, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADKILN_DEVICE", need("cpu"))
    monkeypatch.setenv("GRADKILN_TUNING", str(tmp_path / "own.jsonl"))
    names = usual(monkeypatch)
    for language, text, line in blocks(page):
        for prepare in (prepare for piece, prepare in NEEDS.items() if piece in text):
            prepare(names, monkeypatch)
        for pattern, replacement in SHRUNK.items():
            text = re.sub(pattern, replacement, text)
        if language == "python":
            # Those of this page are run by its mpiexec.
            if page != "distributed":
                exec(compile("\n" * line + text, PAGES[page], "exec"), names)
        elif language == "sh":
            for command in text.replace("\\\n", " ").splitlines():
                _run_command(command, monkeypatch)
        elif language == "toml":
            # The blocks after it read it.
            Path("train.toml").write_text(text)
        else:
            pieces = [piece for piece in SHOWN if piece in text]
            assert pieces, f"the block at line {line} is neither run nor listed"
            assert all(not SHOWN[piece] or piece in (ROOT / SHOWN[piece]).read_text() for piece in pieces)
