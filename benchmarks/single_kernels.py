"""Each distinct matmul, attention and convolution of some built-in workloads, beside PyTorch's.

On a GPU those are cuBLAS, cuDNN and the attention that PyTorch picks, in a CUDA graph. Each operator
runs alone, forward and backward, on operands and results that are already of the precision's type.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from agreement import TOLERANCE
from peers import graphed
from timing import Runner, in_turns, repeated, steps_in_a_round
from torch.nn import functional

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Device, bind
from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.halves import narrowed
from gradkiln.ir.program import Builder, read
from gradkiln.ir.rounding import from_memory, rounded, to_memory
from gradkiln.ir.types import Shape, TensorType
from gradkiln.passes.context import PassContext
from gradkiln.train.compiler import compile_module
from gradkiln.train.replay import Replay
from gradkiln.train.workloads import WORKLOADS

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "matmul": torch.matmul,
    "conv2d": functional.conv2d,
    "attention": lambda q, k, v, scale, causal, window: functional.scaled_dot_product_attention(
        q, k, v, scale=scale, is_causal=causal, enable_gqa=True
    ),
}


class Case(NamedTuple):
    """The last shape is the result's."""

    op: str
    shapes: tuple[Shape, ...]
    attrs: tuple[tuple[str, Any], ...]


def cases(workloads: list[str]) -> list[Case]:
    modules = (lower(WORKLOADS[name].graph(), sizes={}, training=True, outputs=[0]) for name in workloads)
    found = (
        Case(value.op, tuple(each.shape for each in (*value.args, value)), tuple(value.attrs.items()))
        for module in modules
        for value in read(module).values
        if value.op in IN_TORCH
    )
    return list(dict.fromkeys(found))


def ours(case: Case, arrays: list[np.ndarray], device: Device, dtype: str) -> tuple[Runner, list[np.ndarray]]:
    """`arrays` are the operands and the result's gradient. Gives the result and the operands' gradients."""
    types = {f"in{n}": TensorType(shape, dtype) for n, shape in enumerate(case.shapes)}
    made = {f"out{n}": TensorType(case.shapes[n], dtype) for n in range(-1, len(case.shapes) - 1)}

    def module() -> Any:
        b = Builder()
        *args, g = (b.slot(name, type) for name, type in types.items())
        y = b.emit(case.op, *args, **dict(case.attrs))
        rule = OPS[case.op].gradient
        assert rule
        results = y, *rule(b, g, y, *args, **dict(case.attrs))
        return b.finish({name: narrowed(b, each, dtype) for name, each in zip(made, results, strict=True)})

    plan = compile_module(module, PassContext(device.spec, disabled=("join",)), case.op)
    memory = {name: device.allocate(type.nbytes) for name, type in (types | made).items()}
    for name, array in zip(types, arrays, strict=True):
        device.write(memory[name], to_memory(array, dtype))
    replay = Replay(device, bind(device, plan, memory))

    def run(steps: int) -> None:
        replay.run(steps)
        device.wait()

    run(1)
    return run, [from_memory(device.read(memory[name]), type.size, dtype) for name, type in made.items()]


def theirs(case: Case, arrays: list[np.ndarray], where: str, dtype: str) -> Callable[[], list[torch.Tensor]]:
    layout = torch.channels_last if (case.op, where) == ("conv2d", "cuda") else torch.contiguous_format
    *args, g = (torch.tensor(x).to(where, getattr(torch, dtype), memory_format=layout) for x in arrays)

    def step() -> list[torch.Tensor]:
        tracked = [each.detach().requires_grad_() for each in args]
        y = IN_TORCH[case.op](*tracked, **dict(case.attrs))
        return [y.detach(), *torch.autograd.grad(y, tracked, g)]

    return step


def measure(case: Case, device: Device, dtype: str) -> dict[str, Any]:
    where = "cuda" if device.spec.backend != "cpu" and torch.cuda.is_available() else "cpu"
    rng = np.random.default_rng(0)
    arrays = [rounded(rng.standard_normal(shape, "float32"), "bfloat16") for shape in case.shapes]
    run, results = ours(case, arrays, device, dtype)
    step = theirs(case, arrays, where, dtype)
    for got, peer, exact in zip(results, step(), theirs(case, arrays, where, "float32")(), strict=True):
        exact, peer = (each.float().cpu().numpy().ravel() for each in (exact, peer))
        allowed = max(TOLERANCE * np.linalg.norm(exact), 2 * np.linalg.norm(peer - exact))
        if not np.linalg.norm(got - exact) <= allowed:
            raise SystemExit(f"{case} does not agree with PyTorch")
    peer_run = graphed(step) if where == "cuda" else repeated(step, lambda: None)
    steps = steps_in_a_round(run, 0.01 if where == "cuda" else 0.5)
    times = in_turns({"us": (run, steps), "pytorch_us": (peer_run, steps)})
    row = {"op": case.op, "shapes": case.shapes[:-1], **dict(case.attrs)}
    return row | times | {"ratio": times["pytorch_us"] / times["us"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[2:])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    args = parser.parse_args()
    device, ratios = open_device(args.device), dict[str, list[float]]()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    if device.spec.backend == "cpu":
        torch.set_num_threads(device.spec.cores)
    for case in cases(args.workload):
        row = measure(case, device, DTYPES[args.precision])
        ratios.setdefault(case.op, []).append(row["ratio"])
        print(json.dumps(row), flush=True)
    means = {op: statistics.geometric_mean(each) for op, each in ratios.items()}
    print(json.dumps({"device": device.spec.name, "geometric_means": means}))


if __name__ == "__main__":
    main()
