"""A step's time after tuning, beside the peer that the untuned step met."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import gradkiln as gk

from benchmarks.common.timing import Runner, in_turns, repeated


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune",
        metavar="BUDGET",
        help="after timing each step untuned, tune it for this long into your records, and time it again",
    )


def after_tuning(
    graph: gk.Graph, keywords: Any, batch: Mapping[str, np.ndarray], budget: str, peer: Runner, steps: int
) -> dict[str, Any]:
    """`keywords` are those of the build, and `steps` is the length of a round."""
    axes = (each for name, x in graph.inputs.items() for each in zip(x.shape, batch[name].shape, strict=True))
    sizes = {str(name): size for name, size in axes if not isinstance(name, int)}
    print(gk.tune(graph, budget=budget, sizes=sizes, **keywords), file=sys.stderr, flush=True)
    with gk.build_session(graph, **keywords) as session:
        session.step(batch)
        ours = repeated(session.step, session.wait)
        times = in_turns({"step_us": (ours, steps), "pytorch_us": (peer, steps)})
    return {"tuned_for": budget, **times, "ratio": times["pytorch_us"] / times["step_us"]}
