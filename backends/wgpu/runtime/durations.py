"""Estimates of how long a call or a copy keeps an adapter busy."""

import functools
import re

from ....ir.device import DeviceSpec
from ...runtime import Call
from ...shaders.submissions import work_us

_FLOPS_PER_STATEMENT, _BYTES_PER_STATEMENT = 2, 16

_LET = re.compile(r"let (\w+) : (?:i32|bool) = (.*);")
_LOOP = re.compile(r"for \(var \w+ : i32 = 0i; \w+ < (?:(\d{1,10})i|(\w+))")
_CLAMPED = re.compile(r"\(max\(min\(.*, (\d{1,10})i\), 0i\)\)")
_BRANCH = re.compile(r"if \((\w+)\) \{")
_LAST_BLOCK = re.compile(r"\(\(v__1 \* -1i\)(?: \+ (\d{1,10})i\))? >= 0i")
_FIRST_BLOCK = re.compile(r"\(v__1 \+ -(\d{1,10})i\) >= 0i")


def copy_us(nbytes: int, spec: DeviceSpec) -> int:
    return work_us(0, 2 * nbytes, spec)


def call_us(call: Call, spec: DeviceSpec) -> int:
    """From the work that its plan states. A module's plan states none, so there the code is counted."""
    if call.dispatch and call.dispatch.nbytes:
        flops, nbytes = call.dispatch.flops, call.dispatch.nbytes
    else:
        statements = call.code.threads * count_statements(call.function.source, call.code.blocks)
        flops = _FLOPS_PER_STATEMENT * statements
        nbytes = min(sum(region.nbytes for region in call.regions), _BYTES_PER_STATEMENT * statements)
    return work_us(flops, nbytes, spec)


@functools.lru_cache(maxsize=256)
def count_statements(source: bytes, blocks: int) -> int:
    """About how many one thread of each block runs, added up over the blocks."""
    total, runs, values = 0, [blocks], dict[str, str]()
    for line in map(str.strip, source.decode(errors="replace").splitlines()):
        if line.startswith("}") and len(runs) > 1:
            runs.pop()
        if line.endswith("{"):
            inner = runs[-1]
            if loop := _LOOP.match(line):
                inner *= int(loop[1]) if loop[1] else _most_trips(loop[2], values)
            elif len(runs) == 2 and (branch := _BRANCH.match(line)):
                inner = _blocks_within(values.get(branch[1], ""), blocks)
            runs.append(min(inner, 2**62))
        elif line.endswith(";"):
            total += runs[-1]
            if let := _LET.match(line):
                values[let[1]] = let[2]
    return total


def _most_trips(name: str, values: dict[str, str]) -> int:
    """Attention's loop over tiles runs between ends that are clamped to their number."""
    names = name, *re.findall(r"\w+", values.get(name, ""))
    return max((int(end[1]) for each in names if (end := _CLAMPED.match(values.get(each, "")))), default=1)


def _blocks_within(condition: str, blocks: int) -> int:
    """Each kernel of a shared launch is under a test of the block's number."""
    first, last = _FIRST_BLOCK.search(condition), _LAST_BLOCK.search(condition)
    stop = min(int(last[1] or 0) + 1, blocks) if last else blocks
    return max(stop - (int(first[1]) if first else 0), 1)
