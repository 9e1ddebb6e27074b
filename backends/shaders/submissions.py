"""Estimates of how long work keeps an adapter busy, and where they cut it into submissions.

A system resets a GPU that is busy with one submission for too long: after two seconds on Linux and Windows,
and after a few hundred milliseconds on macOS.
"""

import math
from collections.abc import Sequence

from ...ir.device import DeviceSpec

# At the typical rates of the adapter's kind. A slow one can take many times as long and not be reset, while
# the fastest still take milliseconds, beside which the gap between two submissions is nothing.
SUBMISSION_US = 20_000


def work_us(flops: int, nbytes: int, spec: DeviceSpec) -> int:
    return math.ceil(spec.launch_us + flops / spec.flops_per_us + nbytes / spec.bytes_per_us)


def cut(durations: Sequence[int]) -> list[slice]:
    """The longest runs that each fit in a submission. What is too long for one gets one to itself."""
    runs, start, total = [], 0, 0
    for n, us in enumerate(durations):
        if n > start and total + us > SUBMISSION_US:
            runs.append(slice(start, n))
            start, total = n, 0
        total += us
    return [*runs, slice(start, len(durations))]
