"""Times LoRA with recomputation on a Llama of 8B random weights, stored as NF4 beside bf16, at 1 x 2048.

Each storage has a process of its own. The host's peak is that process's whole resident memory, with the
compiler and the libraries in it. On the CPU, or with --tiny, the model is tiny.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import gradkiln as gk
from gradkiln.backends.devices import open_device

from benchmarks.common import heaviest
from benchmarks.common.random_llama import random_llama
from benchmarks.common.side_by_side import Fields, side_by_side
from benchmarks.common.timing import microseconds, repeated
from benchmarks.common.workloads import decoder

_UNTIED = {"tie_word_embeddings": False}
_LARGE = decoder(128256, layers=32, width=4096, inner=14336, heads=32, shared=8) | _UNTIED
_TINY = decoder(1000, layers=2, width=256, inner=512, heads=4, shared=2) | _UNTIED
_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_RANK = 16


def adapted(sizes: dict[str, int], weights: str, tokens: int) -> gk.Graph:
    g = random_llama(sizes, weights, [1, tokens])
    gk.nn.lora(g, _ADAPTED, _RANK, 2 * _RANK)
    assert isinstance(g.outputs, dict)
    g.set_outputs([g.cross_entropy_loss(g.outputs["logits"], g.input("labels", [1, tokens], "int32"))])
    return g


def _job(sizes: dict[str, int], tokens: int, weights: str, device: str, profile: bool) -> Iterator[Fields]:
    start, optimizer = time.perf_counter(), gk.Optimizer.adamw(1e-4)
    session, report = gk.build_session_with_report(
        adapted(sizes, weights, tokens),
        device=device,
        precision="bf16",
        optimizer=optimizer,
        recompute=1,
        tuning=False,
    )
    session.wait()
    yield {"build_s": time.perf_counter() - start, "compile_s": sum(report.seconds.values())}
    text = np.random.default_rng(0).integers(sizes["vocab_size"], size=(1, tokens + 1))
    session.step({"input_ids": text[:, :-1], "labels": text[:, 1:]})
    yield {
        "first_loss": session.read_loss(),
        "ms": microseconds(repeated(session.step, session.wait), 1) / 1e3,
        "last_loss": session.read_loss(),
        "device_gib": session.memory_summary().total / 2**30,
        "weights_gib": session.memory_summary().parameters / 2**30,
        "host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    if profile:
        yield {"kernels": heaviest.of_step(session)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "vulkan", "cpu"], default="cuda")
    parser.add_argument("--weights", nargs="+", choices=["bf16", "int8", "nf4"], default=["bf16", "nf4"])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list the heaviest kernels")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds for the builds")
    args = parser.parse_args()
    sizes, tokens = (_TINY, 64) if args.tiny or args.device == "cpu" else (_LARGE, 2048)
    print(open_device(args.device).spec.name)
    print("weights  step, ms  of the first  device, GiB  its weights  host, GiB  build, s  compiling  loss")
    jobs = {each: partial(_job, sizes, tokens, each, args.device, args.profile) for each in args.weights}
    first, failed = None, False
    for weights, row in side_by_side(jobs, args.deadline):
        if "error" in row:
            failed = True
            print(weights, row, flush=True)
            continue
        first = first or row["ms"]
        print(
            f"{weights:7} {row['ms']:9.1f} {row['ms'] / first:13.2f} {row['device_gib']:12.2f} "
            f"{row['weights_gib']:12.2f} {row['host_gib']:10.2f} {row['build_s']:9.0f} "
            f"{row['compile_s']:10.0f}  {row['first_loss']:.3f} to {row['last_loss']:.3f}",
            *row.get("kernels", ()),
            sep="\n",
            flush=True,
        )
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
