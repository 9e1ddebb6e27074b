"""Exports random graphs with bounds, and runs them at random sizes beside the float64 reference.

PYTHONPATH=tests python -m tests.long.bounded_modules --device cpu --seeds 0:100
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import gradkiln as gk
from gradkiln.deploy.c.library import write_library
from gradkiln.deploy.export.signature import Signature
from gradkiln.deploy.module.archive import read_module
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.passes.training.autodiff import autodiff

from support.libraries import Library
from support.modules import exported
from support.ragged_graphs import MOST, RaggedGraph
from support.ragged_runs import RUNS, expected, state_of
from support.random_graphs import norm
from support.seed_runs import report_and_exit, seeds_of


def mismatches(seed, device, folder):
    case, path = RaggedGraph(seed), folder / "m.gkm"
    g, outputs = case.graph, case.pick([0, 1, 2], [1], [1, 2])
    bounds = {name: case.pick(MOST, MOST + 2, 16) for name in case.names}
    # Runs of two rows, so that a batch is cut up and padded.
    batch = Signature(g, outputs).batch
    module = exported(g, path, device, outputs=outputs, bounds=bounds | ({batch: 2} if batch else {}))
    contents, values = read_module(path)
    library = None
    if device == "cpu":
        write_library(folder / f"libseed{seed}.so", contents, values)
        library = Library(folder / f"libseed{seed}.so")
    draws = any(buffer.slot == "draws" for buffer in contents.variants[0].plan.buffers)
    for run in range(RUNS):
        sizes = case.sizes()
        feed = case.feed(sizes)
        got = module.run(feed)
        if library:
            status, flat = library.run({name: sizes[name] for name in library.names("size")}, feed)
            if status or not all(map(np.array_equal, flat, map(np.ravel, got))):
                yield f"the library differs from the module at {sizes}"
        # Each run of a batch draws anew.
        if draws and batch:
            continue
        program = read(autodiff(lower(g, sizes=sizes, training=False, outputs=outputs)))
        wanted = expected(program, state_of(g, feed, run))
        for n, array in zip(outputs, got, strict=True) if wanted else ():
            want, allowed = wanted[slots.output(n)]
            if array.shape != want.shape or not norm(array - want) <= allowed:
                yield f"output {n} is wrong at {sizes} of {bounds}, after {case.groups}"
    if library:
        library.close()


def failure(seed, device):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return "\n".join(mismatches(seed, device, Path(folder)))
        except gk.GradkilnError as error:
            return repr(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="on the CPU, the C library must give the same bits")
    parser.add_argument("--seeds", default="0:100", help="START:STOP")
    args = parser.parse_args()
    seeds = seeds_of(args.seeds)
    report_and_exit(args.device, seeds, (failure(seed, args.device) for seed in seeds))


if __name__ == "__main__":
    main()
