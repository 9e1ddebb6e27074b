"""Every case of the scan's tests on one device, at several lengths and in several builds.

PYTHONPATH=tests python -m tests.long.loops --device cpu
"""

import argparse
import contextlib
import itertools
import os
import runpy

from support.cuda_emulator import emulated
from support.paths import TESTS

BUILDS = {
    "plain": ({}, 1e-5),
    "recompute": ({"recompute": 1}, 1e-5),
    "bf16": ({"precision": "bf16"}, 6e-2),
    "tf32": ({"precision": "tf32"}, 8e-3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trips", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=list(BUILDS))
    args, arch = parser.parse_args(), os.environ.get("GRADKILN_TEST_EMULATE")
    tests = runpy.run_path(str(TESTS / "frontend" / "operators" / "test_scan.py"))
    with emulated(arch) if arch else contextlib.nullcontext():
        for trips, build in itertools.product(args.trips, args.builds):
            (options, tolerance), cases = BUILDS[build], tests["CASES"]
            got = tests["run_on"](args.device, tests["graph_of"](cases, trips), **options)
            tests["assert_agree"](got, tests["expected_of"](cases, trips), tolerance)
            print(f"{trips} trips, {build}: agrees", flush=True)


if __name__ == "__main__":
    main()
