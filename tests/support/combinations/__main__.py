"""Trains, resumes and exports small models under random combinations of features, beside PyTorch.

PYTHONPATH=tests python -m support.combinations --device cpu,vulkan --seeds 0:500 --jobs 4
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from ..seed_runs import report_and_exit, seeds_of
from .comparison import failure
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
    os.environ |= {"GRADKILN_CACHE": "off", "OMP_NUM_THREADS": "1"}
    seeds, devices = seeds_of(args.seeds), args.device.split(",")
    draws = [Draw(seed, devices[seed % len(devices)], **dict(args.set)) for seed in seeds]
    report_pairs(draws, devices)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        report_and_exit(args.device, seeds, pool.map(failure, draws))


if __name__ == "__main__":
    main()
