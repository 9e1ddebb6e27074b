"""What sizes that fit no tile cost: a training step of a GPT as wide as GPT-2, in time per flop.

A vocabulary of 50,257 and a sequence of 1,000 are each set beside the round size next to them.
"""

import argparse
import dataclasses
import json

import numpy as np

import gradkiln as gk

from benchmarks.common.timing import in_turns, repeated, steps_in_a_round

# The vocabulary and the sequence's length.
SIZES = {
    "round": (50304, 1024),
    "vocabulary": (50257, 1024),
    "sequence": (50304, 1000),
    "both": (50257, 1000),
}


def flops(config: gk.models.Gpt2Config, batch: int) -> int:
    """Of the products, forward and backward. Attention counts the pairs that its mask leaves."""
    weights = config.width * (12 * config.width * config.layers + config.vocabulary)
    return batch * config.context * (6 * weights + 7 * config.layers * config.width * (config.context + 1))


def session_for(config: gk.models.Gpt2Config, batch: int, device: str) -> gk.Session:
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, config.context], dtype="int32") for name in ("ids", "labels"))
    g.set_outputs([g.cross_entropy_loss(gk.models.Gpt2(g, config)(ids), labels)])
    session = gk.build_session(g, device=device, precision="bf16", optimizer=gk.Optimizer.adamw(1e-4))
    rng = np.random.default_rng(0)
    session.step({name: rng.integers(0, config.vocabulary, x.shape) for name, x in g.inputs.items()})
    return session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=2, help="with few, the vocabulary counts for more")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--odd", nargs="+", choices=list(SIZES)[1:], default=list(SIZES)[1:])
    args = parser.parse_args()
    usual = dataclasses.replace(gk.models.GPT2, layers=args.layers)
    configs = {
        name: dataclasses.replace(usual, vocabulary=SIZES[name][0], context=SIZES[name][1])
        for name in ("round", *args.odd)
    }
    sessions = {name: session_for(config, args.batch, args.device) for name, config in configs.items()}
    runners = {name: repeated(session.step, session.wait) for name, session in sessions.items()}
    steps = steps_in_a_round(runners["round"], 0.03)
    times = in_turns({name: (run, steps) for name, run in runners.items()})
    rates = {name: flops(config, args.batch) / times[name] / 1e6 for name, config in configs.items()}
    for name, session in sessions.items():
        row = {
            "sizes": SIZES[name],
            "step_us": times[name],
            "tflops": rates[name],
            "loss": session.read_loss(),
        }
        print(json.dumps(row | {"lost_per_flop": rates["round"] / rates[name] - 1}), flush=True)


if __name__ == "__main__":
    main()
