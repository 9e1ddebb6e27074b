"""Trains a transformer with mixtures of experts on the characters of a text file, and writes a sample."""

import argparse
import sys
from pathlib import Path

import numpy as np
from chargpt import HEAD_WIDTH, REPORT_EVERY, WARMUP, print_sample, read_windows, sample
from mnist import positive

import gradkiln as gk

BALANCING_WEIGHT = 0.01


def make_graph(letters: int, args: argparse.Namespace) -> gk.Graph:
    g, width, imbalances = gk.Graph(), HEAD_WIDTH * args.heads, []
    ids = g.input("ids", ["batch", args.context], dtype="int32")
    following = g.input("following", ["batch", args.context], dtype="int32")
    x = gk.nn.Embedding(g, "letters", letters, width)(ids)
    for name in (f"layers.{n}" for n in range(args.layers)):
        attention = gk.nn.Attention(g, f"{name}.attention", width, args.heads, causal=True, rope_theta=1e4)
        experts = gk.nn.MixtureOfExperts(g, f"{name}.experts", width, width, args.experts, args.top_k)
        x = x + attention(gk.nn.RmsNorm(g, f"{name}.first_norm", width)(x))
        mixed, imbalance = experts(gk.nn.RmsNorm(g, f"{name}.second_norm", width)(x))
        x = x + mixed
        imbalances.append(imbalance)
    logits = gk.nn.Linear(g, "head", width, letters)(gk.nn.RmsNorm(g, "norm", width)(x))
    loss, imbalance = (
        g.cross_entropy_loss(logits, following),
        sum(imbalances[1:], imbalances[0]) / args.layers,
    )
    total = loss + BALANCING_WEIGHT * imbalance
    g.set_outputs({"total": total, "loss": loss, "imbalance": imbalance, "logits": logits})
    return g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", help="auto, cuda, vulkan or cpu (default: GRADKILN_DEVICE, or auto)")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--heads", type=positive, default=4, help=f"each adds {HEAD_WIDTH} to the width")
    parser.add_argument("--experts", type=positive, default=8)
    parser.add_argument("--top-k", type=positive, default=2, help="the experts that each character meets")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--length", type=positive, default=500, help="characters in the sample")
    args = parser.parse_args()

    alphabet, windows = read_windows(args.file, args.context)
    random, optimizer = np.random.default_rng(0), gk.Optimizer.adamw(args.lr, beta2=0.99)
    with gk.build_session(
        make_graph(len(alphabet), args), device=args.device, optimizer=optimizer
    ) as session:
        for step in range(args.steps):
            batch = windows[random.integers(len(windows), size=args.batch)]
            session.set_learning_rate(args.lr * min((step + 1) / WARMUP, 1 - step / args.steps))
            session.step({"ids": batch[:, :-1], "following": batch[:, 1:]})
            if step % REPORT_EVERY == 0 or step == args.steps - 1:
                loss, imbalance = map(session.read_output, ("loss", "imbalance"))
                print(f"step {step}: loss {loss:.4f} imbalance {imbalance:.3f}", flush=True)
        prompt = windows[random.integers(len(windows)), :-1].tolist()
        written = "".join(alphabet[sample(session, prompt, args.length, random)])
    print_sample(written)


if __name__ == "__main__":
    try:
        main()
    except gk.GradkilnError as error:
        sys.exit(f"{type(error).__name__}: {error}")
