"""A pretrained model's perplexity on a text with its weights in each storage, and how far its logits lie from
those of the same weights widened beforehand. The default text is Debian's dict-devil.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import gradkiln as gk

_STORAGES = None, "bf16", "int8", "nf4"


def _windows(args: argparse.Namespace) -> np.ndarray:
    """Spread evenly over the text, whose lines are joined."""
    raw = args.text.read_bytes()
    text = " ".join((gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode().split())
    ids = np.array(Tokenizer.from_pretrained(args.model).encode(text).ids)
    starts = np.linspace(0, len(ids) - args.length - 1, args.windows + 2, dtype=int)[1:-1]
    return np.stack([ids[start : start + args.length + 1] for start in starts])


def _session(args: argparse.Namespace, weights: str | None) -> gk.Session:
    g = gk.load_pretrained(args.model, 1, args.length, weights=weights)
    assert isinstance(g.outputs, dict)
    logits = g.outputs["logits"]
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [1, args.length], "int32")), logits])
    return gk.build_inference_session(g, device=args.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/dictd/devil.dict.dz"))
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    batches = [{"input_ids": ids[None, :-1], "labels": ids[None, 1:]} for ids in _windows(args)]
    print("weights    MiB  perplexity  largest difference from the logits of widened weights")
    wide = _session(args, None)
    for weights in _STORAGES:
        session = _session(args, weights) if weights else wide
        losses = [session.run(batch)[0] for batch in batches]
        for name in session.param_names() if weights else ():
            wide.set_parameter(name, session.read_param(name))
        gap = np.abs(session.run(batches[0])[1] - wide.run(batches[0])[1]).max()
        size = session.memory_summary().parameters / 2**20
        print(f"{weights or 'float32':7} {size:6.0f} {np.exp(np.mean(losses)):11.2f}  {gap:.1e}", flush=True)


if __name__ == "__main__":
    main()
