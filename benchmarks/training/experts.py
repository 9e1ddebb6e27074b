"""Mixtures of experts: an imported Qwen3-MoE beside PyTorch, and one layer with 8 and with 64 experts.

On CUDA that is in bf16, beside torch.compile with fused AdamW, whose step no CUDA graph can capture. On the
CPU everything is smaller and in f32, beside PyTorch eager.
"""

import argparse
import json
import time
from collections.abc import Iterator
from functools import partial

import gradkiln as gk
from gradkiln.backends.devices import open_device

from benchmarks.common import imported_jobs
from benchmarks.common.imported_models import Model
from benchmarks.common.side_by_side import Fields, Job, share_the_cores, side_by_side
from benchmarks.common.timing import microseconds, repeated, steps_in_a_round

TOP_K = 4
# Tokens, width and an expert's hidden width.
LAYERS = {"cuda": (8192, 768, 512), "cpu": (2048, 192, 128)}


def _qwen(batch: int, length: int, vocabulary: int, layers: int, width: int, hidden: int) -> Model:
    config = {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "moe_intermediate_size": hidden,
        "num_experts": 32,
        "num_experts_per_tok": TOP_K,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 192,
        "head_dim": 64,
    }
    return Model("CausalLM", "qwen3_moe", batch, length, config)


MODELS = {"cuda": _qwen(8, 1024, 32000, 4, 768, 512), "cpu": _qwen(4, 128, 2000, 1, 192, 128)}


def layer(device: str, experts: int) -> Iterator[Fields]:
    """Forward and backward with the routing, to the weights and the tokens, and no update."""
    g, (tokens, width, hidden), start = gk.Graph(), LAYERS[device], time.perf_counter()
    x = g.parameter("x", [tokens, width], lambda random, shape: random.standard_normal(shape, "float32"))
    y, imbalance = gk.nn.MixtureOfExperts(g, "moe", width, hidden, experts, TOP_K)(x)
    g.set_outputs([g.mse_loss(y, x) + 0.01 * imbalance])
    session = gk.build_session(
        g, device=device, precision="bf16" if device == "cuda" else "fp32", tuning=False
    )
    run = repeated(session.backward, session.wait)
    run(1)
    yield {"build_s": time.perf_counter() - start}
    yield {"ms": microseconds(run, steps_in_a_round(run, 0.06)) / 1e3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MODELS, default="cuda")
    parser.add_argument("--no-peer", action="store_true", help="time gradkiln alone")
    parser.add_argument("--profile", action="store_true", help="list the model's heaviest kernels")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds for the builds")
    args = parser.parse_args()
    model = MODELS[args.device]
    jobs: dict[str, Job] = {f"{count} experts": partial(layer, args.device, count) for count in (8, 64)}
    jobs["moe"] = partial(imported_jobs.ours, model, args.device, args.profile)
    if not args.no_peer:
        compiled = partial(imported_jobs.pytorch_best, captured=False)
        jobs["PyTorch"] = partial(compiled if args.device == "cuda" else imported_jobs.pytorch_eager, model)
    print(open_device(args.device).spec.name, flush=True)
    share_the_cores(args.device)
    times = {}
    for name, row in side_by_side(jobs, args.deadline):
        kernels = row.pop("kernels", ())
        print(f"{name} {json.dumps(row)}", *kernels, sep="\n", flush=True)
        if "error" not in row:
            times[name] = row["ms"]
    for slow, fast in (("64 experts", "8 experts"), ("PyTorch", "moe")):
        if slow in times and fast in times:
            print(f"{slow} over {fast}: {times[slow] / times[fast]:.2f}")
    raise SystemExit(int(len(times) < len(jobs)))


if __name__ == "__main__":
    main()
