"""Matching a file's regular expressions in a process of their own, since nothing can stop `re` half-way."""

import json
import subprocess
import sys
from collections.abc import Sequence

from ...ir.support.errors import DataError

# The second is for each pattern and name, and many times what a match takes.
MOST_SECONDS, _SECONDS_EACH = 5.0, 20e-6

_PROGRAM = """
import json, re, sys
patterns, names = json.load(sys.stdin)
for pattern in patterns:
    print(json.dumps(list(filter(re.compile(pattern).fullmatch, names))), flush=True)
"""


def full_matches(patterns: Sequence[str], names: Sequence[str], place: str) -> dict[str, set[str]]:
    """The names that each pattern matches. `place` is where the patterns come from."""
    if not patterns:
        return {}
    seconds = MOST_SECONDS + _SECONDS_EACH * len(patterns) * len(names)
    command, given = [sys.executable, "-I", "-S", "-c", _PROGRAM], json.dumps([patterns, names]).encode()
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=seconds, check=True)
    except subprocess.TimeoutExpired as late:
        slow = patterns[min((late.stdout or b"").count(b"\n"), len(patterns) - 1)]
        raise DataError(
            f"{place}: the pattern {slow!r:.200} backtracks, and was stopped after {seconds:.0f} seconds: "
            "write it without nested repeats, or list the layers' names"
        ) from None
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "strerror", None) or "its process failed"
        raise DataError(f"{place}: {sys.executable} cannot match its patterns: {reason}") from None
    return {x: set(json.loads(line)) for x, line in zip(patterns, done.stdout.splitlines(), strict=True)}
