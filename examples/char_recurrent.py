"""Trains an LSTM, a GRU or a Mamba on the characters of a text file, and scores it on the last tenth."""

import argparse
import sys
from pathlib import Path

import numpy as np
from chargpt import print_sample, read_text, sample
from mnist import positive

import gradkiln as gk

REPORT_EVERY = 100
RECURRENT: dict[str, type[gk.nn.Lstm | gk.nn.Gru]] = {"lstm": gk.nn.Lstm, "gru": gk.nn.Gru}


def make_graph(model: str, characters: int, context: int, layers: int, width: int) -> gk.Graph:
    g = gk.Graph()
    ids = g.input("ids", ["batch", context], dtype="int32")
    following = g.input("following", ["batch", context], dtype="int32")
    if model == "mamba":
        logits = gk.models.Mamba(g, gk.models.MambaConfig(characters, layers, width))(ids)
    else:
        embedded = gk.nn.Embedding(g, "characters", characters, width)(ids)
        states, _ = RECURRENT[model](g, "recurrent", width, width, layers)(embedded)
        logits = gk.nn.Linear(g, "head", width, characters)(states)
    g.set_outputs({"loss": g.cross_entropy_loss(logits, following), "logits": logits})
    return g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=[*RECURRENT, "mamba"], default="lstm")
    parser.add_argument("--device", help="auto, cuda, vulkan or cpu (default: GRADKILN_DEVICE, or auto)")
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--length", type=positive, default=300, help="characters in the sample")
    args = parser.parse_args()

    text = read_text(args.file)
    if len(text) // 10 <= args.context:
        raise gk.DataError(f"{args.file} has {len(text)} characters, but its tenth must exceed --context")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, args.context + 1)
        for part in np.split(ids, [-(len(ids) // 10)])
    )
    random = np.random.default_rng(0)

    def batch_of(windows: np.ndarray) -> dict[str, np.ndarray]:
        rows = windows[random.integers(len(windows), size=args.batch)]
        return {"ids": rows[:, :-1], "following": rows[:, 1:]}

    g = make_graph(args.model, len(alphabet), args.context, args.layers, args.width)
    with gk.build_session(g, device=args.device, optimizer=gk.Optimizer.adamw(args.lr)) as session:
        for step in range(args.steps):
            session.set_learning_rate(args.lr * (1 - step / args.steps))
            session.step(batch_of(training))
            if step % REPORT_EVERY == 0 or step == args.steps - 1:
                print(f"step {step}: loss {session.read_loss():.4f}", flush=True)
        losses = [session.run(batch_of(held_out), outputs=["loss"])[0] for _ in range(20)]
        print(f"held out: loss {np.mean(losses):.4f}")
        written = "".join(alphabet[sample(session, held_out[0, :-1].tolist(), args.length, random)])
    print_sample(written)


if __name__ == "__main__":
    try:
        main()
    except gk.GradkilnError as error:
        sys.exit(f"{type(error).__name__}: {error}")
