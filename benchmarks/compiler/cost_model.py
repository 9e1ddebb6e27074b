"""Holds the rates of the fusion's cost model against measured kernels, and fits rates to those.

Every dispatch of some steps is timed by itself, in the step's order, so that it finds the caches as it would.
"""

import argparse
import json
from collections.abc import Iterator

import numpy as np
from scipy.optimize import nnls

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.passes.cost import TENSOR_SPEEDUP
from gradkiln.tools.profile.step_profile import first_step

from benchmarks.common.timing import dispatch_microseconds

STEPS = "diffusion:fp32", "chargpt:fp32", "chargpt:bf16", "smollm2-short:bf16", "resnet18:bf16"


def kernels(step: str, device: str) -> Iterator[tuple[float, ...]]:
    """For each distinct one: its time, then one launch, its bytes, its flops and those on tensor cores."""
    name, precision = step.split(":")
    graph, optimizer = WORKLOADS[name].graph(), WORKLOADS[name].optimizer
    with gk.build_session(graph, device=device, precision=precision, optimizer=optimizer) as session:
        bound, opened = first_step(session, {}), open_device(device)
        times = dispatch_microseconds([opened.record_timed([call]) for call in bound.replay.calls])
    by_kernel = {each.kernel: (each, us) for each, us in zip(bound.plan.dispatches, times, strict=True)}
    for dispatch, us in by_kernel.values():
        narrow = bool(dispatch.narrow and opened.spec.tensor_cores)
        yield us, 1, dispatch.nbytes, dispatch.flops * (not narrow), dispatch.flops * narrow


def described(prices: np.ndarray, work: np.ndarray, measured: np.ndarray) -> dict[str, float]:
    ratios = work @ prices / measured
    rates = np.divide(1, prices, out=np.full(4, np.inf), where=prices > 0)
    return {
        "launch_us": prices[0],
        "gb_per_s": rates[1] / 1e3,
        "tflops": rates[2] / 1e6,
        "tensor_tflops": rates[3] / 1e6,
        "median_predicted_over_measured": float(np.median(ratios)),
        "share_within_twofold": float(np.mean(abs(np.log2(ratios)) <= 1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", nargs="+", default=STEPS, metavar="WORKLOAD:PRECISION")
    args = parser.parse_args()
    spec = open_device(args.device).spec
    rows = np.array([row for step in args.steps for row in kernels(step, args.device)])
    measured, work = rows[:, 0], rows[:, 1:]
    rates = 1 / spec.launch_us, spec.bytes_per_us, spec.flops_per_us, spec.flops_per_us * TENSOR_SPEEDUP
    in_use = 1 / np.array(rates)
    # In relative error, or the few largest kernels would decide everything.
    fitted = in_use * nnls(work * in_use / measured[:, None], np.ones(len(rows)))[0]
    found = {"in use": described(in_use, work, measured), "fitted": described(fitted, work, measured)}
    print(json.dumps({"device": spec.name, "kernels": len(rows)} | found))


if __name__ == "__main__":
    main()
