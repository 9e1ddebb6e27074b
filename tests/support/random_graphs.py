"""Trains random graphs on a device, beside the float64 reference of the program that no pass has optimised.

PYTHONPATH=tests python -m support.random_graphs --device cpu --seeds 0:2000 --jobs 4
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import gradkiln as gk
from gradkiln.ir import reference
from gradkiln.ir.ops import OPS, Kind
from gradkiln.ir.program import read
from gradkiln.ir.reference import run_loop
from gradkiln.ir.state import slots, update_rule
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.passes.training.update import update
from gradkiln.train.build.compiler import STEP, Entry
from gradkiln.train.build.sessions import build_engine

from support.graph_generator import RandomGraph
from support.seed_runs import failure_text, report_and_exit, seeds_of

# A result may be off by TOLERANCE in relative norm, plus as far as the reference itself moves when every
# operator errs by NOISE. The second term is what lets a sum cancel.
TOLERANCE = 2e-5
NOISE = 8 * float(np.finfo("float32").eps)
NOISY_RUNS = 3
# A graph is drawn again if that noise moves an output by more than this.
WORST_CONDITIONING = 2e-4
UNOPTIMISED_EVERY = 4
EXACT = {"where", "max", "min", "maximum", "minimum", "relu", "neg", "abs", "sign", "cast", "constant"}
DECISIONS = {"greater", "less", "equal", "sign"}


def norm(array):
    return float(np.linalg.norm(np.asarray(array, "float64")))


def noisy_trace(program, state, random):
    """The error depends on the value alone, so elements that tie exactly still do."""
    arrays = {}
    for value in program.values:
        if value.op == "slot":
            array = np.reshape(state[value.attrs["slot"]], value.shape)
        elif value.op == "scan":
            array = run_loop([arrays[arg] for arg in value.args], value.attrs)[value.attrs.get("result", 0)]
        else:
            with np.errstate(all="ignore"):
                array = OPS[value.op].reference(*(arrays[arg] for arg in value.args), **value.attrs)
        array = np.asarray(array, "float64" if value.dtype == "float32" else value.dtype)
        rounds = value.op not in EXACT and value.kind not in (Kind.MOVEMENT, Kind.GENERATOR)
        if rounds and value.dtype == "float32":
            phase = np.frexp(np.nan_to_num(array))[0] * random.uniform(1e4, 2e4) + random.random()
            array = array * (1 + NOISE * (2 * (phase - np.floor(phase)) - 1))
        arrays[value] = array
    return arrays


def rounding_decides(program, exact, noisy):
    """Whether a comparison is so close that the device may rightly take the other side."""
    for value in program.values:
        if value.op in DECISIONS and value.args[0].dtype == "float32":
            with np.errstate(invalid="ignore"):
                gap, moved = (
                    run[value.args[0]] - (run[value.args[1]] if len(value.args) > 1 else 0)
                    for run in (exact, noisy)
                )
                if (np.abs(gap) < 2 * np.abs(moved - gap)).any():
                    return True
    return False


def expectations(case, device):
    """{(step, slot): (value, allowed distance)}, or None for a graph that is too ill-conditioned to judge."""
    engine = build_engine(case.graph, {"device": device, **case.keywords}, training=True)
    schema, context = engine.state.schema, engine.compiler.context()
    context.update = schema.update
    module = engine.compiler.lower(Entry(STEP, engine.all_outputs), schema)
    program = read(update(autodiff(module, context), context))
    engine.state.start_averages()
    start = {slot: engine.state.read(slot) for slot in engine.state.memory}
    states, random, expected = [dict(start) for _ in range(1 + NOISY_RUNS)], np.random.default_rng(0), {}
    for step, feed in enumerate(case.feeds):
        for state in states:
            state.update({slots.input(name): array for name, array in feed.items()})
        exact = reference.trace(program, states[0])
        runs = [noisy_trace(program, state, random) for state in states[1:]]
        if any(rounding_decides(program, exact, run) for run in runs):
            return None
        for slot, value in program.results.items():
            for state, run in zip(states, [exact, *runs], strict=True):
                state[slot] = run[value]
            kind, want = slot.split(":")[0], exact[value].astype("float64")
            if kind in ("output", "parameter", "average"):
                spread = max(norm(run[value] - want) for run in runs)
                scale = norm(want if kind == "output" else want - start[slot])
                if not spread <= WORST_CONDITIONING * norm(want) < 1e3:
                    return None
                expected[step, slot] = want, TOLERANCE * scale + spread
    return expected


def draw(seed, device):
    for attempt in itertools.count():
        case = RandomGraph(seed, attempt)
        try:
            expected = expectations(case, device)
        except gk.GraphError as error:
            if "no gradient for any" not in str(error):
                raise
        else:
            if expected:
                return case, expected


def train(case, device, disabled=""):
    """What each step leaves on the device, by (step, slot)."""
    got = {}
    passes = f"{disabled},{os.environ.get('GRADKILN_DISABLE_PASSES', '')}"
    with (
        mock.patch.dict(os.environ, GRADKILN_DISABLE_PASSES=passes),
        gk.build_session(case.graph, device=device, **case.keywords) as session,
    ):
        for step, feed in enumerate(case.feeds):
            session.step(feed)
            got |= {(step, slots.output(n)): session.read_output(n) for n in range(len(case.graph.outputs))}
            got |= {(step, slots.parameter(name)): session.read_param(name) for name in case.graph.parameters}
            if "ema_decay" in case.keywords:
                with session.use_ema():
                    for name in case.graph.parameters:
                        got[step, update_rule.average(name)] = session.read_param(name)
    return got


def mismatches(seed, device):
    """A line for each result of this seed's graph that is wrong."""
    case, expected = draw(seed, device)
    got, want = train(case, device), {key: value for key, (value, _) in expected.items()}
    pairs = [("compiled against reference", got, want, 1)]
    if seed % UNOPTIMISED_EVERY == 0:
        plain = train(case, device, "rewrite,fuse")
        pairs += [("unoptimised against reference", plain, want, 1), ("against unoptimised", got, plain, 2)]
    return [
        f"{what}: {slot} after step {step} is off by {distance:.2g}, where {sides * allowed:.2g} is allowed"
        for what, a, b, sides in pairs
        for (step, slot), (_, allowed) in expected.items()
        if not (distance := norm(a[step, slot].astype("float64") - b[step, slot])) <= sides * allowed
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", default="0:100", help="START:STOP, or a list such as 3,17")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    os.environ["GRADKILN_CACHE"] = "off"
    seeds = seeds_of(args.seeds)
    failure = functools.partial(failure_text, mismatches, device=args.device)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        report_and_exit(args.device, seeds, pool.map(failure, seeds))


if __name__ == "__main__":
    main()
