"""A seeded slice of the long check on PyTorch's own operator samples."""

import re
import subprocess
import sys

import pytest

from support.paths import ROOT

pytest.importorskip("torch")
pytest.importorskip("expecttest")


def test_a_slice_of_op_db_is_right_or_refused_by_name():
    # In a process of its own, since importing the database changes PyTorch's global settings.
    command = [sys.executable, "-m", "tests.long.op_db", "--device=cpu", "--operators=12", "--samples=3"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) right, \d+ refused, 0 failed, 0 wrong", done.stdout)[1]) >= 8, done.stdout
