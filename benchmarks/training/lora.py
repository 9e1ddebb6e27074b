"""Times LoRA on an imported Llama of 1.2B frozen bf16 weights, beside PyTorch's best and Liger's kernels.

Liger needs `pip install liger-kernel`. The check takes one text, since eager PyTorch in f32 needs so much
memory. On the CPU the model is tiny, and the one peer is PyTorch eager.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from gradkiln.backends.devices import open_device

from benchmarks.common import imported_jobs
from benchmarks.common.imported_models import Model
from benchmarks.common.side_by_side import Fields, Job, share_the_cores, side_by_side
from benchmarks.common.workloads import LLAMA_1B, decoder
from benchmarks.training.imported import COLUMNS, step_lines

_LARGE = Model("CausalLM", "llama", 4, 2048, LLAMA_1B, lora_rank=16, dtype=torch.bfloat16)
_TINY = Model("CausalLM", "llama", 2, 64, decoder(1000, 2, 128, 256, 4, 2), lora_rank=16)
_PEERS = "PyTorch", "Liger"


def _liger(model: Model) -> Iterator[Fields]:
    """Eager, with neither torch.compile nor a CUDA graph."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return imported_jobs.pytorch_best(model, captured=False, compiled=False)


def _jobs(args: argparse.Namespace) -> dict[str, Job]:
    on_cpu = args.device == "cpu"
    model = _TINY if on_cpu else _LARGE
    jobs: dict[str, Job] = {
        "PyTorch": partial(imported_jobs.pytorch_eager if on_cpu else imported_jobs.pytorch_best, model),
        "Liger": partial(_liger, model),
        "ours": partial(imported_jobs.ours, model, args.device, args.profile),
        "recomputed": partial(imported_jobs.ours, model, args.device, False, recompute=1),
        "check": partial(imported_jobs.check, replace(model, batch=1), args.device),
    }
    return {name: job for name, job in jobs.items() if name in args.only and not (on_cpu and name == "Liger")}


def main() -> None:
    names = [*_PEERS, "ours", "recomputed", "check"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "vulkan", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", action="store_true", help="list our heaviest kernels")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds for the builds")
    args = parser.parse_args()
    print(open_device(args.device).spec.name)
    share_the_cores(args.device)
    peers, failed = dict[str, Fields](), False
    print(" " * 16 + "  ".join(heading for heading, _, _ in COLUMNS), flush=True)
    for name, row in side_by_side(_jobs(args), args.deadline):
        failed |= "error" in row or row.get("agrees") is False
        if "error" in row or name == "check":
            print(name, row, flush=True)
        elif name in _PEERS:
            peers[name] = row
        else:
            for peer, theirs in (peers or {"": {}}).items():
                row |= {f"pytorch_{key}": value for key, value in theirs.items()}
                row |= {"ratio": theirs["ms"] / row["ms"]} if theirs else {}
                print(step_lines(row | {"workload": f"{name:.6} {peer}"}), flush=True)
                row.pop("kernels", None)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
