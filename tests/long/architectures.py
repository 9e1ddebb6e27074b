"""Imports tiny models of transformers, timm, torchvision and diffusers, and compares them with PyTorch.

python -m tests.long.architectures --reference               # on the NumPy reference
python -m tests.long.architectures --device cuda --jobs 16   # compiled
python -m tests.long.architectures --back-end                # through torch.compile, on the CPU
python -m tests.long.architectures --only Bloom "convnext*" speech
"""

import argparse
import collections
import fnmatch
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

from .architecture_cases.comparison import BACK_END
from .architecture_cases.outcomes import CASES, outcome_of

NEEDED_SHARE = 0.95


def _matching(pattern: str) -> list[str]:
    return [
        name
        for name, case in CASES.items()
        if pattern in (case.field, case.library) or fnmatch.fnmatchcase(name, f"{pattern}*")
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", default="cpu")
    where.add_argument(
        "--reference", action="store_true", help="use the NumPy reference, and compile nothing"
    )
    where.add_argument(
        "--back-end", dest="device", action="store_const", const=BACK_END, help="go through torch.compile"
    )
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--only", nargs="+", default=["*"], help="beginnings of names, fields or libraries")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.only if not _matching(pattern)]:
        parser.error(f"no architecture matches {unknown[0]!r}")
    if arguments.jobs < 1:
        parser.error("--jobs needs 1 or more")
    names = list(dict.fromkeys(name for pattern in arguments.only for name in _matching(pattern)))
    run = functools.partial(outcome_of, device=None if arguments.reference else arguments.device)
    counts: collections.Counter[str] = collections.Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for done in as_completed([pool.submit(run, name) for name in names]):
            outcome = done.result()
            counts[outcome.kind] += 1
            print(f"{outcome.name:44} {outcome.seconds:4.0f} s  {outcome.kind}: {outcome.detail}", flush=True)
    tried = len(names) - counts["skipped"]
    print(", ".join(f"{kind} {count}" for kind, count in counts.items()))
    if not tried:
        return 1
    print(f"{counts['agrees']} of {tried} ({counts['agrees'] / tried:.1%}) import and agree")
    return int(counts["disagrees"] > 0 or counts["agrees"] < NEEDED_SHARE * tried)


if __name__ == "__main__":
    sys.exit(main())
