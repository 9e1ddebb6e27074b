"""Builds the training step of one long chain of operators, and checks its gradient against NumPy's."""

import argparse
import time

import numpy as np

import gradkiln as gk

START = np.linspace(-1, 1, 8, dtype="float32")
TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", type=int, default=20_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    g = gk.Graph()
    x, value, slope = g.parameter("w", START.shape, init=START), START.astype("float64"), np.ones(START.size)
    for _ in range(args.operators // 2):
        x, slope, value = -g.tanh(x), -slope / np.cosh(value) ** 2, -np.tanh(value)
    g.set_outputs([g.sum(x)])
    started = time.perf_counter()
    with gk.build_session(g, device=args.device) as session:
        session.backward()
        gradient, seconds = session.read_param_grad("w"), time.perf_counter() - started
    error = np.linalg.norm(gradient - slope) / np.linalg.norm(slope)
    if not error <= TOLERANCE:
        raise SystemExit(f"the gradient lies {error:.1e} of its norm from NumPy's")
    print(f"{args.operators:,} operators: {seconds:.1f} s to the first gradient, which lies {error:.0e} away")


if __name__ == "__main__":
    main()
