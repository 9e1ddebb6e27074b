"""Runs every script in `tests/support/compiled_cases/` with and without the back end of `torch.compile`.

python -m tests.long.back_end
python -m tests.long.back_end --emulate sm_90 --only language_model_under_autocast
"""

import argparse
import contextlib
import sys
import traceback
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from gradkiln.backends.devices import open_device

from support.compiled_cases import CASES, check
from support.cuda_emulator import emulated


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--emulate", metavar="ARCH", help="run CUDA's kernels for it, on the CPU's tensors")
    arguments, failures = parser.parse_args(), 0
    with contextlib.ExitStack() as stack:
        if arguments.emulate:
            stack.enter_context(emulated(arguments.emulate))
            stack.enter_context(
                mock.patch(
                    "gradkiln.train.pytorch.backend.compiled.device_of", return_value=open_device("cuda")
                )
            )
        for name in arguments.only:
            try:
                check(*CASES[name])
                print(f"{name}: agrees", flush=True)
            except Exception:
                failures += 1
                print(f"{name}: {traceback.format_exc(limit=-3)}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
