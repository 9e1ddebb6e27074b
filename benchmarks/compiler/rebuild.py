"""Seconds to build SmolLM2-135M's training step, each time in a new process and on one temporary cache.

cold     the cache is empty
edited   the last layer alone has a narrower MLP
cached   the first graph again
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import gradkiln as gk
from gradkiln.backends.devices import open_device

from benchmarks.common.side_by_side import Fields, side_by_side

_MODEL = gk.models.SMOLLM2_135M
_DEADLINE = 1200


def training_graph(hidden_sizes: list[int], batch: int, context: int) -> gk.Graph:
    """`gk.models.Llama`, with the MLP's width given for each layer."""
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, context], dtype="int32") for name in ("x", "labels"))
    tokens = gk.nn.Embedding(g, "tokens", _MODEL.vocabulary, _MODEL.width)
    x = tokens(ids)
    for n, hidden in enumerate(hidden_sizes):
        x = gk.nn.TransformerBlock(
            g,
            f"layers.{n}",
            _MODEL.width,
            _MODEL.heads,
            hidden,
            kv_heads=_MODEL.kv_heads,
            causal=True,
            rope_theta=_MODEL.rope_theta,
            norm="rms",
            activation="swiglu",
            bias=False,
        )(x)
    x = gk.nn.RmsNorm(g, "norm", _MODEL.width)(x)
    g.set_outputs([g.cross_entropy_loss(g.matmul_bt(x, tokens.weight), labels)])
    return g


def _build(args: argparse.Namespace, cache: str, last_hidden: int) -> Iterator[Fields]:
    os.environ["GRADKILN_CACHE"] = cache
    name = open_device(args.device).spec.name
    graph = training_graph([*[_MODEL.hidden] * (args.layers - 1), last_hidden], args.batch, args.context)
    started = time.perf_counter()
    _, report = gk.build_session_with_report(
        graph, device=args.device, precision=args.precision, optimizer=gk.Optimizer.adamw(1e-3), tuning=False
    )
    seconds = time.perf_counter() - started
    yield {"device": name, "seconds": seconds, "by_pass": {} if report.from_cache else report.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--layers", type=int, default=_MODEL.layers)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16", "fp16"], default="bf16")
    args, found = parser.parse_args(), dict[str, Fields]()
    with tempfile.TemporaryDirectory() as cache:
        for name, hidden in {"cold": _MODEL.hidden, "edited": 1280, "cached": _MODEL.hidden}.items():
            found |= side_by_side({name: partial(_build, args, cache, hidden)}, _DEADLINE)
            if "error" in (fields := found[name]):
                raise SystemExit(f"{name}: {fields['error']}")
            parts = (f"{part} {seconds:.1f}" for part, seconds in fields["by_pass"].items() if seconds >= 0.1)
            print(f"{name:<7}{fields['seconds']:6.1f} s  {', '.join(parts)}", flush=True)
    share = found["edited"]["seconds"] / found["cold"]["seconds"]
    print(f"{found['cold']['device']}: the edited model takes {share:.0%} of the cold build's time")


if __name__ == "__main__":
    main()
