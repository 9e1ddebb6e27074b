"""What each process of a long run does."""

import contextlib
import os
import tempfile
import traceback

from ..cuda_emulator import emulated
from .comparison import mismatches
from .draws import EMULATED


def start(scratch):
    """Draws share kernels. Each worker has its own cache, since the emulator's kernels serve one process."""
    os.environ["GRADKILN_CACHE"] = tempfile.mkdtemp(dir=scratch)


def _cpu_seconds():
    """With those of ranks and compilers."""
    return sum(os.times()[:4])


def run(draw):
    """What is wrong, and the CPU seconds that it took."""
    before = _cpu_seconds()
    try:
        with emulated(EMULATED) if EMULATED else contextlib.nullcontext():
            found = mismatches(draw)[:5]
    except Exception as error:
        found = [
            f"{type(error).__name__}: {str(error)[:2500]}",
            "".join(traceback.format_tb(error.__traceback__, -5)),
        ]
    return found, _cpu_seconds() - before
