"""What tuning gains over the defaults, on three models that are not among the built-in workloads.

python -m benchmarks.kernels.tuning --device cuda --budget 60s --json results.json
python -m benchmarks.kernels.tuning --device cpu --small
"""

import argparse
import dataclasses
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradkiln as gk
from gradkiln.tools.sample_inputs import fill_randomly

ROUNDS = 15
ROUND_SECONDS = 0.05


def autoencoder(small: bool) -> gk.Graph:
    batch, widths = (72, [300, 170, 44]) if small else (360, [1500, 900, 340, 88])
    g = gk.Graph()
    x = g.input("x", [batch, widths[0]])
    g.set_outputs([g.mse_loss(gk.nn.Mlp(g, "coder", [*widths, *widths[-2::-1]], "gelu")(x), x)])
    return g


def transformer(small: bool) -> gk.Graph:
    batch, length, layers, width = (4, 48, 2, 96) if small else (12, 96, 3, 192)
    g = gk.Graph()
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(500, length, layers, width, heads=4))
    ids, labels = (g.input(name, [batch, length], dtype="int32") for name in ("ids", "labels"))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


def convnet(small: bool) -> gk.Graph:
    batch, channels = (8, [3, 12, 24, 40]) if small else (48, [3, 40, 80, 120])
    g = gk.Graph()
    h = g.input("x", [batch, 3, 40, 40])
    for n in range(3):
        h = g.relu(gk.nn.Conv2d(g, f"conv{n}", channels[n], channels[n + 1], 3, padding=1)(h))
        h = g.avg_pool_2d(h, 2)
    logits = gk.nn.Linear(g, "head", channels[-1] * 25, 37)(g.reshape(h, [batch, -1]))
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [batch], dtype="int32"))])
    return g


MODELS: dict[str, tuple[Callable[[bool], gk.Graph], gk.Optimizer]] = {
    "autoencoder": (autoencoder, gk.Optimizer.adam(1e-4)),
    "transformer": (transformer, gk.Optimizer.adamw(1e-4)),
    "convnet": (convnet, gk.Optimizer.sgd(1e-3, momentum=0.9)),
}


def step_us(session: gk.Session, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        session.step()
    session.wait()
    return (time.perf_counter() - started) * 1e6 / steps


def measure(name: str, arguments: argparse.Namespace, records: Path) -> dict[str, Any]:
    """The times come from two new Sessions that take turns, and not from the tuner."""
    make, optimizer = MODELS[name]
    graph = make(arguments.small)
    keywords = {"device": arguments.device, "precision": arguments.precision, "optimizer": optimizer}
    report = gk.tune(graph, budget=arguments.budget, tuning=records, **keywords)
    print(f"\n{name}\n{report}", flush=True)
    with (
        gk.build_session(graph, tuning=False, **keywords) as default,
        gk.build_session(graph, tuning=records, **keywords) as tuned,
    ):
        losses = []
        for session in (default, tuned):
            fill_randomly(session)
            step_us(session, 5)
            losses.append(session.read_loss())
        steps = 64 * math.ceil(ROUND_SECONDS * 1e6 / step_us(default, 5) / 64)
        steps = min(steps, math.ceil(10 * ROUND_SECONDS * 1e6 / step_us(default, 5)))
        rounds = [(step_us(default, steps), step_us(tuned, steps)) for _ in range(ROUNDS + 1)][1:]
    default_us, tuned_us = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"new Sessions: {default_us:.1f} us by default, {tuned_us:.1f} us tuned "
        f"({default_us / tuned_us:.3f}x); losses after 5 steps {losses[0]:.6f} and {losses[1]:.6f}",
        flush=True,
    )
    return {
        "default_us": default_us,
        "tuned_us": tuned_us,
        "losses": losses,
        "tuner": dataclasses.asdict(report),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--budget", default="60s", help="for each model")
    parser.add_argument("--small", action="store_true", help="sizes for a CPU")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results there")
    parser.add_argument(
        "--records", type=Path, metavar="PATH", help="keep every trial there, and resume from it"
    )
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            results[name] = measure(name, arguments, arguments.records or Path(folder, f"{name}.jsonl"))
            gain = statistics.geometric_mean(
                each["default_us"] / each["tuned_us"] for each in results.values()
            )
            if arguments.json:
                arguments.json.write_text(
                    json.dumps({"version": 1, "gain": gain, "models": results}, indent=1)
                )
    print(f"\ngeometric mean: {gain:.3f}x")


if __name__ == "__main__":
    main()
