"""CPU seconds and peak memory of the passes over SmolLM2-135M's training step. It needs no GPU.

Each depth is measured in a new process, from lowering to the placed plan, for an H100's specification.
Importing the compiler and generating code are not timed. The peak is the whole process's.
"""

import argparse
import dataclasses
import json
import multiprocessing
import resource
import sys
import time
from typing import Any

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.analysis import parameter_info, size_info
from gradkiln.ir.state import slots
from gradkiln.ir.support.imports import import_compiler
from gradkiln.passes.context import PassContext
from gradkiln.train.build.options import precision_for
from gradkiln.train.optim.traced import rule_of


def training_graph(layers: int, batch: int, context: int) -> gk.Graph:
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, context], dtype="int32") for name in ("x", "labels"))
    model = gk.models.Llama(g, dataclasses.replace(gk.models.SMOLLM2_135M, layers=layers))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


def measure(layers: int, batch: int, context: int, precision: str) -> dict[str, Any]:
    import_compiler()
    from gradkiln.frontend.lowering import lower
    from gradkiln.passes.pipeline import run_passes
    from gradkiln.passes.plan.planning import make_plan

    graph, marks = training_graph(layers, batch, context), {}

    def mark(name: str, module: Any = None) -> None:
        marks[name] = time.process_time()

    types = {
        name: size_info.tensor_type(graph.parameters[name], {}) for name in parameter_info.trainable(graph)
    }
    rule = rule_of(gk.Optimizer.adamw(1e-3, weight_decay=0), types)
    passes = PassContext(spec_for("sm_90"), rule, slots.output(0), observer=mark)
    passes.precision = precision_for(graph, precision, True, None)[0]
    started = time.process_time()
    module = lower(graph, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(graph))
    mark("lower")
    make_plan(run_passes(module, passes), passes, lambda launches: ((), ()))
    mark("plan")
    times = [started, *marks.values()]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "layers": layers,
        "cpu_seconds": times[-1] - started,
        "peak_bytes": peak,
        "operators": passes.record.kernels_before,
        "dispatches": passes.record.dispatches,
        "distinct_launches": passes.record.distinct_launches,
        "by_pass": {name: times[n + 1] - times[n] for n, name in enumerate(marks)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16", "fp16"], default="bf16")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [
            pool.apply(measure, (layers, args.batch, args.context, args.precision)) for layers in args.layers
        ]
    if args.json:
        print(
            json.dumps(
                {"batch": args.batch, "context": args.context, "precision": args.precision, "depths": rows}
            )
        )
        return
    for row in rows:
        print(
            f"{row['layers']:3} layers{row['cpu_seconds']:7.2f} s{row['peak_bytes'] / 1e9:6.2f} GB"
            f"{row['operators']:7} operators{row['dispatches']:6} dispatches"
            f"{row['distinct_launches']:4} distinct"
        )
        print("    " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in row["by_pass"].items()))
    if len(rows) > 1:
        depth, seconds = (rows[-1][key] / rows[0][key] for key in ("layers", "cpu_seconds"))
        print(f"{depth:.3g} times the layers take {seconds:.1f} times as long")


if __name__ == "__main__":
    main()
