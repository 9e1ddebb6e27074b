"""Long runs, many Sessions, threads, processes and interrupts. Exits with 1 if anything grows or differs.

Each check runs in a new process. It needs Linux, whose /proc gives the process's memory.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from .stress_cases import own_loop, run_time_sizes, runtime, sessions, user_cache
from .stress_cases.measuring import in_new_process

CHECKS = {
    check.__name__: check
    for group in (sessions, own_loop, user_cache, run_time_sizes, runtime)
    for check in group.CHECKS
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args, failed = parser.parse_args(), False
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            passed, figures = in_new_process(CHECKS[name], args.device, Path(folder))
        print(f"{'ok' if passed else 'FAILED':7}{name:20}{figures}", flush=True)
        failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
