"""Runs random graphs at random sizes in plans built for bounds, beside the float64 reference at exact sizes.

PYTHONPATH=tests python -m support.ragged_runs --device cpu --seeds 0:1000
"""

import argparse
import contextlib
import os
from unittest import mock

import numpy as np

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.bounded.rules import Rules
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.passes.plan import skipping
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.train.session import engine_of

from support.ragged_graphs import MOST, RaggedGraph
from support.random_graphs import NOISY_RUNS, TOLERANCE, noisy_trace, norm, rounding_decides
from support.seed_runs import failure_text, report_and_exit, seeds_of

RUNS = 3


@contextlib.contextmanager
def poisoned(only=None):
    """Beyond the true sizes, every float and its gradient is NaN unless a mask says otherwise.

    No pattern matches across a NaN, so `only` may name the one operator whose results get them.
    """
    lowered = Rules.lowered

    def with_nans(rules, node, args, fixed):
        x, inside = lowered(rules, node, args, fixed), rules.places.inside(rules.survey.layouts[node])
        if inside is None or x.dtype != "float32" or node in rules.masks.zero or only not in (None, node._op):
            return x
        if node in rules.masks.spared:
            return x + x.builder.emit("where", inside, 0.0, np.nan)
        return x * x.builder.emit("where", inside, 1.0, np.nan)

    with mock.patch.object(Rules, "lowered", with_nans):
        yield


def program_of(g, sizes, bounded=(), before_autodiff=lambda module: module):
    outputs, wrt = range(len(g.outputs)), parameter_info.reached(g, 0)
    module = lower(g, sizes=sizes, training=True, outputs=outputs, loss=0, wrt=wrt, bounded=bounded)
    return read(autodiff(before_autodiff(module)))


def state_of(g, feed, draws):
    state = {slots.parameter(name): parameter_info.initial_value(g, name, 0) for name in g.parameters}
    state |= {slots.input(name): array for name, array in feed.items()}
    return state | {slots.SEED: 0, slots.DRAWS: draws, slots.FAULT: 0}


def expected(program, state):
    """{slot: (value, allowed distance)}, which is empty where rounding decides a comparison."""
    exact, random = reference.trace(program, state), np.random.default_rng(0)
    runs = [noisy_trace(program, state, random) for _ in range(NOISY_RUNS)]
    if any(rounding_decides(program, exact, run) for run in runs):
        return {}
    return {
        slot: (exact[x], TOLERANCE * max(norm(exact[x]), 0.01) + max(norm(run[x] - exact[x]) for run in runs))
        for slot, x in program.results.items()
        if slot != slots.DRAWS
    }


def junk(dtype, size):
    return np.full(size, np.nan if dtype == "float32" else 1 if dtype == "bool" else -(2**31))


def on_reference(g, bounds):
    with poisoned():
        return traced(program_of(g, bounds, bounds))


def traced(program):
    def run(sizes, feed, state):
        state = state | {slots.SIZES: [sizes[name] for name in sorted(sizes)]}
        for slot, x in program.slots.items():
            state[slot] = np.append(state[slot], junk(x.dtype, x.type.size - np.size(state[slot])))
        arrays = reference.trace(program, state)
        return {slot: arrays[x] for slot, x in program.results.items()}

    return run


def on_device(g, bounds, device, precision="fp32"):
    session = gk.build_session(g, device=device, bounds=bounds, precision=precision)
    engine = engine_of(session)

    def run(sizes, feed, state):
        for name, array in engine.checker.check(feed).items():
            memory = engine.training.for_input(name, array.type)
            engine.device.write(memory, np.full(memory.nbytes, 255, "uint8"))
        with poisoned(), mock.patch.object(skipping, "LEAST_ELEMENTS", 0):
            session.backward(feed)
        assert len(engine.replays()) == 1 and all(bound.entry.bounds for bound in engine.bound.values())
        got = {slots.output(n): session.read_output(n) for n in range(len(g.outputs))}
        return got | {slots.gradient(name): session.read_param_grad(name) for name in g.parameters}

    return run


def mismatches(seed, device=None):
    """A line for each result of this seed's graph that is wrong. With no device, on the reference."""
    case, found = RaggedGraph(seed), []
    g, bounds = case.graph, {name: case.pick(MOST, MOST + 2, 16) for name in case.names}
    run = on_device(g, bounds, device) if device else on_reference(g, bounds)
    for draws in range(RUNS):
        sizes = case.sizes()
        feed = case.feed(sizes)
        state = state_of(g, feed, draws)
        got = run(sizes, feed, state)
        for slot, (want, allowed) in expected(program_of(g, sizes), state).items():
            distance = norm(np.ravel(got.get(slot, 0))[: want.size] - want.ravel())
            if not distance <= allowed:
                found.append(f"{slot} at {sizes} of {bounds} is off by {distance:.2g}, after {case.groups}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="by default the reference runs the bounded program too")
    parser.add_argument("--seeds", default="0:100", help="START:STOP")
    args = parser.parse_args()
    os.environ["GRADKILN_CACHE"] = "off"
    seeds = seeds_of(args.seeds)
    failures = (failure_text(mismatches, seed, args.device) for seed in seeds)
    report_and_exit(args.device or "reference", seeds, failures)


if __name__ == "__main__":
    main()
