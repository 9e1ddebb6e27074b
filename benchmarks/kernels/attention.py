"""Attention, forward plus backward, at the built-in transformers' sizes, beside PyTorch's fastest back end.

Both sides run on bf16 operands, several times in one CUDA graph. The longest case is also run a little
shorter, at a length that fits no tile.
"""

import argparse
import json
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Device
from gradkiln.ir.dtypes import rounded
from gradkiln.ir.ops.base import with_size

from benchmarks.kernels.single_kernels import Case, cases, ours, side_by_side, theirs

WORKLOADS = ("smollm2-short", "chargpt", "smollm2-long")
BACK_ENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ODD_LENGTH = 1000


def flops(case: Case) -> int:
    """Of two products forward and five backward, over the pairs that a causal mask leaves."""
    batch, heads, length, dim = case.shapes[0]
    return 7 * batch * heads * length * (length + 1) * dim


def measure(case: Case, device: Device) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    arrays = [rounded(rng.standard_normal(shape, "float32"), "bfloat16") for shape in case.shapes]
    exact = theirs(case, arrays, "cuda", "float32")()

    def errors(results: list[torch.Tensor]) -> np.ndarray:
        pairs = zip(results, exact, strict=True)
        return np.array([float((got.cuda().view_as(wanted) - wanted).norm()) for got, wanted in pairs])

    run, results = ours(case, arrays, device, "bfloat16")
    step = theirs(case, arrays, "cuda", "bfloat16")
    peers = {f"{name}_us": sdpa_kernel(back_end)(step) for name, back_end in BACK_ENDS.items()}
    peer_errors = [errors([each.contiguous() for each in peer()]) for peer in peers.values()]
    error_ratio = float(np.max(errors([torch.tensor(each) for each in results]) / np.min(peer_errors, 0)))
    if not error_ratio <= 2:
        raise SystemExit(f"{case} is {error_ratio:.3g} times as far from f32 as PyTorch is")
    times = side_by_side(run, peers, "cuda", 0.01)
    row = {"device": device.spec.name, "shapes": case.shapes[:2], "error_ratio": error_ratio, **times}
    fastest = min(times[f"{name}_us"] for name in BACK_ENDS)
    return row | {"tflops": flops(case) / times["us"] / 1e6, "ratio": fastest / times["us"]}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = open_device("cuda")
    found = [case for case in cases(list(WORKLOADS)) if case.op == "attention"]
    odd = found[-1]._replace(shapes=tuple(with_size(shape, 2, ODD_LENGTH) for shape in found[-1].shapes))
    for case in (*found, odd):
        print(json.dumps(measure(case, device)), flush=True)


if __name__ == "__main__":
    main()
