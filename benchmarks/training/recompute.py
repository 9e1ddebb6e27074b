"""The memory that recomputation saves in a 12-layer transformer, and the time that it costs."""

import argparse
import json

import numpy as np

import gradkiln as gk

from benchmarks.common.timing import microseconds, repeated

# batch, context, width, heads, steps in a round
SCALES = {"full": (16, 256, 256, 4, 10), "small": (4, 64, 64, 2, 2)}
LAYERS, VOCABULARY = 12, 256


def transformer(batch: int, context: int, width: int, heads: int) -> gk.Graph:
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, context], dtype="int32") for name in ("x", "labels"))
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(VOCABULARY, context, LAYERS, width, heads))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


def measure(device: str, scale: str, recompute: int | None) -> dict[str, float]:
    batch, context, width, heads, steps = SCALES[scale]
    graph, optimizer = transformer(batch, context, width, heads), gk.Optimizer.adamw(1e-4)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (batch, context + 1))
    with gk.build_session(graph, device=device, optimizer=optimizer, recompute=recompute) as session:
        session.step({"x": tokens[:, :-1], "labels": tokens[:, 1:]})
        return {
            "step_us": microseconds(repeated(session.step, session.wait), steps),
            "scratch_bytes": session.memory_summary().scratch,
            "dispatches": len(session.plan().dispatches),
            "final_loss": session.read_loss(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--segment", type=int, default=2, help="layers in a segment")
    parser.add_argument("--small", action="store_true", help="a size for the CPU")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    scale = "small" if args.small else "full"
    kept, again = (measure(args.device, scale, recompute) for recompute in (None, args.segment))
    memory, time = (again[key] / kept[key] for key in ("scratch_bytes", "step_us"))
    if args.json:
        figures = {"kept": kept, "recomputed": again, "memory_ratio": memory, "time_ratio": time}
        print(json.dumps({"device": args.device, "scale": scale, "segment": args.segment, **figures}))
        return
    for name, row in (("kept", kept), ("recomputed", again)):
        print(
            f"{name:<11}{row['scratch_bytes'] / 2**20:9.1f} MiB{row['step_us'] / 1000:9.2f} ms a step"
            f"{row['dispatches']:6} dispatches   final loss {row['final_loss']:.5f}"
        )
    print(f"{memory:.0%} of the memory, in {time:.0%} of the time")


if __name__ == "__main__":
    main()
