"""Giving the leader the terminal of the process that relaunched itself."""

import contextlib
import os

# Set for the ranks that relaunch.py starts. It holds the name of the terminal, if there is one.
RELAUNCHED = "GRADKILN_RELAUNCHED"


def take_terminal() -> None:
    """mpiexec gives its ranks pipes, on which the leader would show no progress."""
    if name := os.environ.pop(RELAUNCHED, None):
        with contextlib.suppress(OSError):
            terminal = os.open(name, os.O_WRONLY | os.O_NOCTTY)
            os.dup2(terminal, 2)
            os.close(terminal)
