"""Trains, resumes and exports small models under random combinations of features, beside PyTorch.

PYTHONPATH=tests python -m support.combinations --device cpu,vulkan --seeds 0:500 --jobs 4
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from ..seed_runs import seeds_of
from . import worker
from .draws import FEATURES, Draw, all_pairs, pairs_of

PAIRS_SHOWN = 40


def setting(text):
    name, _, value = text.partition("=")
    values = {str(each): each for each in FEATURES.get(name, ())}
    if value not in values:
        raise argparse.ArgumentTypeError(f"{text} is no FEATURE=VALUE among {FEATURES}")
    return name, values[value]


def report_pairs(draws, devices):
    wanted = all_pairs(devices)
    lacking = sorted(wanted.difference(*(pairs_of(draw.features) for draw in draws)), key=str)
    print(f"the seeds cover {len(wanted) - len(lacking)} of {len(wanted)} pairs of values", flush=True)
    for (a, x), (b, y) in lacking * (len(lacking) <= PAIRS_SHOWN):
        print(f"  not {a}={x} with {b}={y}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="one, or a list whose devices take the seeds in turn")
    parser.add_argument("--seeds", default="0:100", help="START:STOP, or a list such as 3,17")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--set", type=setting, nargs="+", default=[], metavar="FEATURE=VALUE", help="not drawn"
    )
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    seeds, devices = seeds_of(args.seeds), args.device.split(",")
    draws = [Draw(seed, devices[seed % len(devices)], **dict(args.set)) for seed in seeds]
    report_pairs(draws, devices)
    failed, spawn = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, worker.start, [scratch]) as pool,
    ):
        for draw, (found, seconds) in zip(draws, pool.map(worker.run, draws), strict=True):
            failed += [draw.seed] * bool(found)
            verdict = "FAILED" if found else "ok"
            print(
                f"seed {draw.seed} {verdict} in {seconds:.1f} CPU s: {draw}", *found, sep="\n  ", flush=True
            )
    print(f"{args.device}: {len(failed)} of {len(seeds)} draws failed", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
