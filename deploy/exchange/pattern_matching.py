"""Matching a file's regular expressions in a process of their own, since no thread can stop `re` half-way."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence

from ...ir.support.errors import DataError

# Of the processor's time. The second is for each pattern and name, and many times what a match takes.
MOST_SECONDS, _SECONDS_EACH = 5.0, 20e-6
# The clock is for Windows, which has no such timer, and is lenient to a busy machine.
_TIMES_BY_THE_CLOCK = 12

# With its own timer it also ends if its parent is killed.
_PROGRAM = """
import json, re, signal, sys
patterns, names, seconds = json.load(sys.stdin)
patterns = list(map(re.compile, patterns))
if hasattr(signal, "setitimer"):
    signal.setitimer(signal.ITIMER_PROF, seconds)
for pattern in patterns:
    print(json.dumps(list(filter(pattern.fullmatch, names))), flush=True)
"""


def full_matches(patterns: Sequence[str], names: Sequence[str], place: str) -> dict[str, set[str]]:
    """The names that each pattern matches. `place` is where the patterns come from."""
    if not patterns:
        return {}
    # A frozen application would start itself again, and load the adapter there too.
    if getattr(sys, "frozen", False) or not sys.executable:
        raise DataError(
            f"{place}: its patterns are matched by a Python interpreter, and this program has none"
        )
    seconds = MOST_SECONDS + _SECONDS_EACH * len(patterns) * len(names)
    command, given = [sys.executable, "-I", "-S", "-c", _PROGRAM], json.dumps([patterns, names, seconds])
    try:
        done = subprocess.run(
            command, input=given.encode(), capture_output=True, timeout=_TIMES_BY_THE_CLOCK * seconds
        )
        lines = done.stdout.splitlines()
        stopped = sys.platform != "win32" and done.returncode == -signal.SIGPROF
    except subprocess.TimeoutExpired as late:
        lines, stopped = (late.stdout or b"").splitlines(), True
    except OSError as error:
        raise DataError(f"{place}: {sys.executable} cannot match its patterns: {error.strerror}") from None
    if stopped:
        raise DataError(
            f"{place}: the pattern {patterns[min(len(lines), len(patterns) - 1)]!r:.200} backtracks, and was "
            f"stopped after {seconds:.0f} seconds: write it without nested repeats, or list the layers' names"
        )
    if done.returncode or len(lines) != len(patterns):
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "its process failed"
        raise DataError(f"{place}: {sys.executable} cannot match its patterns: {reason:.200}")
    return {x: set(json.loads(line)) for x, line in zip(patterns, lines, strict=True)}
