"""Trains a small GPT on the characters of a text file, and then writes a sample."""

import argparse
import codecs
import sys
from pathlib import Path

import numpy as np
from mnist import positive

import gradkiln as gk

HEAD_WIDTH = 32
WARMUP = 50
REPORT_EVERY = 100


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, or else Latin-1. Every line ends in a bare newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise gk.DataError(f"cannot read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    if "\0" in text:
        raise gk.DataError(f"{path} is not a text file; if it is compressed, unpack it first")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_windows(path: Path, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The file's alphabet, and the ids of every context in it with the character that follows."""
    text = read_text(path)
    if len(text) <= context:
        raise gk.DataError(f"{path} has {len(text)} characters, but needs more than --context")
    alphabet, ids = np.unique(list(text), return_inverse=True)
    return alphabet, np.lib.stride_tricks.sliding_window_view(ids, context + 1)


def make_graph(config: gk.models.Gpt2Config) -> gk.Graph:
    g = gk.Graph()
    ids = g.input("ids", ["batch", config.context], dtype="int32")
    following = g.input("following", ["batch", config.context], dtype="int32")
    logits = gk.models.Gpt2(g, config)(ids)
    g.set_outputs({"loss": g.cross_entropy_loss(logits, following), "logits": logits})
    return g


def sample(session: gk.Session, prompt: list[int], length: int, random: np.random.Generator) -> list[int]:
    """Continues a prompt that is one context long."""
    ids = list(prompt)
    for _ in range(length):
        (logits,) = session.run({"ids": [ids[-len(prompt) :]]}, outputs=["logits"])
        # The largest of the logits plus Gumbel noise is a draw from their softmax, here at temperature 0.8.
        ids.append(int(np.argmax(logits[0, -1] + 0.8 * random.gumbel(size=logits.shape[-1]))))
    return ids[len(prompt) :]


def print_sample(written: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(f"\n{written}".encode(encoding, "replace").decode(encoding))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", help="auto, cuda, vulkan or cpu (default: GRADKILN_DEVICE, or auto)")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--context", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=3)
    parser.add_argument("--heads", type=positive, default=4, help=f"each adds {HEAD_WIDTH} to the width")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--length", type=positive, default=500, help="characters in the sample")
    args = parser.parse_args()

    alphabet, windows = read_windows(args.file, args.context)
    config = gk.models.Gpt2Config(
        len(alphabet), args.context, args.layers, HEAD_WIDTH * args.heads, args.heads
    )
    random, optimizer = np.random.default_rng(0), gk.Optimizer.adamw(args.lr, beta2=0.99)
    with gk.build_session(make_graph(config), device=args.device, optimizer=optimizer) as session:
        for step in range(args.steps):
            batch = windows[random.integers(len(windows), size=args.batch)]
            session.set_learning_rate(args.lr * min((step + 1) / WARMUP, 1 - step / args.steps))
            session.step({"ids": batch[:, :-1], "following": batch[:, 1:]})
            if step % REPORT_EVERY == 0 or step == args.steps - 1:
                print(f"step {step}: loss {session.read_loss():.4f}", flush=True)
        prompt = windows[random.integers(len(windows)), :-1].tolist()
        written = "".join(alphabet[sample(session, prompt, args.length, random)])
    print_sample(written)


if __name__ == "__main__":
    try:
        main()
    except gk.GradkilnError as error:
        sys.exit(f"{type(error).__name__}: {error}")
