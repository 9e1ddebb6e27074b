"""Each distinct matmul and convolution of some built-in workloads, beside PyTorch's.

On a GPU those are cuBLAS and cuDNN. Operands and results are already of the precision's type. A matmul and
its two gradients are timed one by one, each in its own layout; a convolution is timed with its gradients,
and on a GPU its operands and results are stored channels-last, as they are inside a network.
On both sides one CUDA graph holds several runs, each of which waits for the one before.
"depthwise" stands for a few convolutions of MobileNetV2 and ConvNeXt, since no workload has one.
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Device, bind
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops import OPS
from gradkiln.ir.program import Builder, Value, read
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import Shape, TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.casts import narrowed
from gradkiln.train.build.compiler import compile_ir
from gradkiln.train.engine.replay import Replay

from benchmarks.common.agreement import TOLERANCE
from benchmarks.common.peers import graphed
from benchmarks.common.timing import Runner, in_turns, repeated, steps_in_a_round

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
OPERATORS = ("matmul", "conv2d", "depthwise")  # attention.py times attention
# Channels, the image's side, the window's and the stride.
DEPTHWISE = ((96, 112, 3, 2), (144, 56, 3, 1), (384, 14, 3, 1), (960, 7, 3, 1), (192, 28, 7, 1))
RUNS_IN_A_GRAPH = 64
IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "matmul": lambda x, y, form: (x.mT if form[0] == "T" else x) @ (y.mT if form[1] == "T" else y),
    "conv2d": functional.conv2d,
    "attention": lambda q, k, v, scale, causal, window: functional.scaled_dot_product_attention(
        q, k, v, scale=scale, is_causal=causal, enable_gqa=True
    ),
}

Arrays = Sequence[np.ndarray | torch.Tensor]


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


def depthwise(channels: int, side: int, window: int, stride: int) -> Case:
    image, result = ((64, channels, size, size) for size in (side, side // stride))
    attrs = {"stride": (stride,) * 2, "padding": (window // 2,) * 2, "dilation": (1, 1), "groups": channels}
    return Case("conv2d", (image, (channels, 1, window, window), result), tuple(attrs.items()))


def timed_apart(case: Case) -> list[Case]:
    """A matmul's `form` says which of its operands are stored transposed."""
    if case.op != "matmul":
        return [case]
    x, w, y = case.shapes
    forms = {"NN": (x, w, y), "NT": (y, w, x), "TN": (x, y, w)}
    return [Case("matmul", shapes, (("form", form),)) for form, shapes in forms.items()]


def _results(b: Builder, case: Case, values: list[Value]) -> tuple[Value, ...]:
    if case.op == "matmul":
        rank, form = len(values[0].shape), dict(case.attrs)["form"]
        axes = (*range(rank - 2), rank - 1, rank - 2)
        x, y = (
            b.emit("transpose", z, axes=axes) if side == "T" else z
            for z, side in zip(values, form, strict=True)
        )
        return (x @ y,)
    *args, g = values
    (y, *others), rule = b.emit_all(case.op, *args, **dict(case.attrs)), OPS[case.op].gradient
    assert rule
    given = ([g, *[None] * len(others)], [y, *others]) if others else (g, y)
    return y, *rule(b, *given, *args, **dict(case.attrs))


def ours(case: Case, arrays: Arrays, device: Device, dtype: str) -> tuple[Runner, list[np.ndarray]]:
    """`arrays` are the operands and the result's gradient. Gives the result and the operands' gradients.

    A matmul takes and gives no gradients.
    """
    channels_last = case.op == "conv2d" and device.spec.backend != "cpu"
    stored = (0, 2, 3, 1) if channels_last else tuple(range(len(case.shapes[0])))
    seen = tuple(np.argsort(stored).tolist())

    def in_memory(shape: Sequence[int]) -> TensorType:
        return TensorType(tuple(shape[axis] for axis in stored), dtype)

    types = {f"in{n}": in_memory(array.shape) for n, array in enumerate(arrays)}
    gradients = 0 if case.op == "matmul" else len(arrays) - 1
    made = {f"out{n}": in_memory(case.shapes[n]) for n in range(-1, gradients)}

    def module() -> Any:
        b = Builder()

        def turned(x: Value, axes: tuple[int, ...]) -> Value:
            return b.emit("transpose", x, axes=axes) if channels_last else x

        results = _results(b, case, [turned(b.slot(name, type), seen) for name, type in types.items()])
        pairs = zip(made, results, strict=True)
        return b.finish({name: narrowed(b, turned(each, stored), dtype) for name, each in pairs})

    precision = Precision(next(name for name in DTYPES if DTYPES[name] == dtype))
    plan = compile_ir(module, PassContext(device.spec, disabled=("join",), precision=precision), case.op)
    memory = {name: device.allocate(type.nbytes) for name, type in (types | made).items()}
    element = getattr(torch, dtype)
    for name, array in zip(types, arrays, strict=True):
        placed = torch.as_tensor(array).to(element).permute(stored).flatten().cpu()
        device.write(memory[name], placed.view(torch.uint8).numpy())
    replay = Replay(device, bind(device, plan, memory))

    def run(steps: int) -> None:
        replay.run(steps)
        device.wait()

    run(1)
    flat = {name: torch.from_numpy(device.read(memory[name])).view(element).float() for name in made}
    return run, [flat[name].view(type.shape).permute(seen).flatten().numpy() for name, type in made.items()]


def theirs(case: Case, arrays: Arrays, where: str, dtype: str) -> Callable[[], list[torch.Tensor]]:
    layout = torch.channels_last if (case.op, where) == ("conv2d", "cuda") else torch.contiguous_format
    *args, g = (torch.as_tensor(x).to(where).to(getattr(torch, dtype), memory_format=layout) for x in arrays)
    if case.op == "matmul":
        return lambda: [IN_TORCH[case.op](*args, g, **dict(case.attrs))]

    def step() -> list[torch.Tensor]:
        tracked = [each.detach().requires_grad_() for each in args]
        y = IN_TORCH[case.op](*tracked, **dict(case.attrs))
        return [y.detach(), *torch.autograd.grad(y, tracked, g)]

    return step


def error_over_allowed(
    case: Case, arrays: Arrays, results: list[np.ndarray], where: str, dtype: str
) -> float:
    """For the worst of our results, by its distance from PyTorch's in f32."""
    errors = []
    peers, exacts = (theirs(case, arrays, where, each)() for each in (dtype, "float32"))
    for got, peer, exact in zip(results, peers, exacts, strict=True):
        allowed = max(TOLERANCE * exact.norm(), 2 * (peer - exact).norm())
        errors.append(float((torch.from_numpy(got).to(where).view(exact.shape) - exact).norm() / allowed))
    return float(np.max(errors))


def side_by_side(
    run: Runner, peers: Mapping[str, Callable[[], Any]], where: str, seconds: float
) -> dict[str, float]:
    """The microseconds of one run of ours, under "us", and of each peer's."""
    steps = steps_in_a_round(run, seconds)
    batch = min(steps, RUNS_IN_A_GRAPH)
    runners: dict[str, Runner] = {"us": lambda count: run(count * batch)}
    for name, step in peers.items():
        several = functools.partial(repeated(step, lambda: None), batch)
        runners[name] = graphed(several) if where == "cuda" else repeated(several, lambda: None)
    times = in_turns({name: (each, steps // batch) for name, each in runners.items()})
    return {name: us / batch for name, us in times.items()}


def measure(case: Case, device: Device, dtype: str, seconds: float) -> dict[str, Any]:
    where = "cuda" if device.spec.backend != "cpu" and torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    shapes = case.shapes[: 2 if case.op == "matmul" else None]
    arrays = [torch.randn(shape, dtype=torch.bfloat16, device=where) for shape in shapes]
    run, results = ours(case, arrays, device, dtype)
    if not error_over_allowed(case, arrays, results, where, dtype) <= 1:
        raise SystemExit(f"{case} does not agree with PyTorch")
    times = side_by_side(run, {"pytorch_us": theirs(case, arrays, where, dtype)}, where, seconds)
    row = {"op": case.op, "shapes": case.shapes[:-1], **dict(case.attrs)}
    return row | times | {"ratio": times["pytorch_us"] / times["us"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[2:])
    parser.add_argument("--operator", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--seconds", type=float, help="of a round of timing; 0.5 on the CPU, and else 0.01")
    args = parser.parse_args()
    device, ratios = open_device(args.device), dict[str, list[float]]()
    seconds = args.seconds or (0.5 if device.spec.backend == "cpu" else 0.01)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    if device.spec.backend == "cpu":
        torch.set_num_threads(device.spec.cores)
    chosen = {each: each.op for whole in cases(args.workload) for each in timed_apart(whole)}
    chosen |= {depthwise(*sizes): "depthwise" for sizes in DEPTHWISE}
    for case, operator in chosen.items():
        if operator not in args.operator:
            continue
        row = measure(case, device, DTYPES[args.precision], seconds)
        ratios.setdefault(operator, []).append(row["ratio"])
        print(json.dumps(row), flush=True)
    means = {op: statistics.geometric_mean(each) for op, each in ratios.items()}
    print(json.dumps({"device": device.spec.name, "geometric_means": means}))


if __name__ == "__main__":
    main()
