"""What the commands that check a range of seeds share."""

import contextlib
import os
import sys
import traceback

from support.cuda_emulator import emulated


def seeds_of(text):
    """START:STOP, or a list such as 3,17."""
    listed = [int(n) for n in text.replace(":", ",").split(",")]
    return range(*listed) if ":" in text else listed


def report_and_exit(where, seeds, failures):
    """`failures` has a text for each seed, which is empty if it passed."""
    failed = []
    for done, (seed, text) in enumerate(zip(seeds, failures, strict=True), 1):
        if text:
            failed.append(seed)
            print(f"seed {seed}:\n{text}", flush=True)
        if done % 25 == 0:
            print(f"{done} done, {len(failed)} failed", flush=True)
    print(f"{where}: {len(failed)} of {len(seeds)} graphs failed", *failed)
    sys.exit(bool(failed))


def failure_text(mismatches, seed, device):
    """The first lines that `mismatches(seed, device)` gives, or the error that it raises."""
    arch = os.environ.get("GRADKILN_TEST_EMULATE")
    try:
        with emulated(arch) if arch else contextlib.nullcontext():
            return "\n".join(mismatches(seed, device)[:6])
    except Exception:
        return traceback.format_exc(limit=-4)[-1500:]
