"""Runs the samples of PyTorch's own `op_db` through `gk.from_torch`, and compares values and gradients.

python -m tests.long.op_db --device cpu --jobs 16
python -m tests.long.op_db --quick --samples 4 --only 'loss$'    # with no export and no build
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import logging
import multiprocessing
import random
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gradkiln as gk
from gradkiln.frontend.analysis import graph_info
from gradkiln.ir.state import slots
from gradkiln.ir.types import in_words

from .op_db_samples import Expected, Sample, mix, operators, samples_of

LEAST_RIGHT = 0.85
# Of each element, and of the largest finite one or 1.
RELATIVE, ABSOLUTE = 1e-4, 1e-5
# An ill-conditioned sample may be off by a multiple of PyTorch's own error in float32, up to a limit.
TIMES_OWN_ERROR, MOST_ABSOLUTE = 2, 1e-2
MOST_IN_A_MODULE = 16
# From best to worst. An operator has the worst outcome of its samples.
OUTCOMES = ("right", "refused", "failed", "wrong")
_NOT_A_REFUSAL = re.compile(r"could not be converted|torch\.export failed|Traceback|def forward|%\w+ :")


class Pack(torch.nn.Module):
    """Samples side by side. Their floats are parameters and buffers, and their other tensors are inputs."""

    def __init__(self, samples: list[Sample]) -> None:
        super().__init__()
        self.samples, self.given = lambda: samples, {"unused": torch.zeros(1)}
        self.names: list[list[str]] = []
        for sample in samples:
            self.names.append([])
            for n, x in enumerate(sample.tensors()):
                self.names[-1].append(name := f"x{sample.number}_{n}")
                if n in sample.trained:
                    self.register_parameter(name, torch.nn.Parameter(x))
                elif x.is_floating_point():
                    self.register_buffer(name, x)
                else:
                    self.given[name] = x

    def forward(self, **given: Any) -> list[Any]:
        operands = [[given[x] if x in given else getattr(self, x) for x in names] for names in self.names]
        return [x for sample, each in zip(self.samples(), operands, strict=True) for x in sample(*each)]


def _imported(samples: list[Sample], quick: bool) -> tuple[gk.Graph, dict[str, Any], list[list[str]]]:
    """The graph, its inputs, and the names of each sample's tensors in it."""
    if not quick:
        pack = Pack(samples)
        given = vars(pack).pop("given")
        g = gk.from_torch(pack, given, named_sizes={})
        return g, {name: given[name].numpy() for name in g.inputs}, pack.names
    from support.aten import read

    tensors = [sample.tensors() for sample in samples]

    def side_by_side(*flat: Any) -> list[Any]:
        given = iter(flat)
        operands = [[next(given) for _ in each] for each in tensors]
        return [x for sample, each in zip(samples, operands, strict=True) for x in sample(*each)]

    numbers = iter(range(sys.maxsize))
    names = [[f"x{next(numbers)}" for _ in each] for each in tensors]
    return *read(side_by_side, *(x for each in tensors for x in each)), names


def _as_read(held: np.ndarray, output: gk.Tensor) -> np.ndarray:
    """An int64 is held as two words, and an output with no elements as one zero."""
    if held.shape == (*output.shape, 2):
        return np.ascontiguousarray(held, "<i4").view("<i8").reshape(output.shape)
    return np.broadcast_to(held, output.shape)


def _run(
    g: gk.Graph, inputs: dict[str, Any], trained: list[str], options: Any
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The outputs after the first, and that one's gradients."""
    others = range(1, len(g.outputs))
    if options.device == "reference":
        from support.operators import run_slots

        words = {slots.input(n): in_words(x) for n, x in inputs.items() if g.inputs[n].dtype == "int64"}
        written = run_slots(g, inputs, wrt=trained, state=words)
        outputs = graph_info.output_tensors(g)
        results = [_as_read(written[slots.output(n)], outputs[n]) for n in others]
        return results, {x: written[slots.gradient(x)] for x in trained}
    if not trained:
        with gk.build_inference_session(g, device=options.device) as session:
            return session.run(inputs)[1:], {}
    with gk.build_session(g, device=options.device) as session:
        session.backward(inputs)
        return [session.read_output(n) for n in others], {x: session.read_param_grad(x) for x in trained}


def _computed(samples: list[Sample], options: Any) -> list[Expected]:
    g, inputs, names = _imported(samples, options.quick)
    outputs, loss = graph_info.output_tensors(g), g.scalar(0.0)
    places = [(n, x) for sample in samples for n, x in enumerate(sample.expected.results)]
    for output, (n, theirs) in zip(outputs, places, strict=True):
        if theirs.requires_grad and theirs.numel():
            loss = loss + g.sum_all(g.cast(output, "float32") * mix(n, theirs.shape))
    wanted = [
        {n: each[n] for n, x in sample.expected.gradients.items() if x.numel()}
        for sample, each in zip(samples, names, strict=True)
    ]
    trained = [name for each in wanted for name in each.values()]
    # This keeps a parameter that no result reads among those that train.
    loss = sum((g.sum_all(g.parameters[name]) * 0.0 for name in trained), loss)
    g.set_outputs([loss, *outputs])
    results, gradients = _run(g, inputs, trained, options)
    left = iter(results)
    return [
        Expected([next(left) for _ in sample.expected.results], {n: gradients[x] for n, x in each.items()})
        for sample, each in zip(samples, wanted, strict=True)
    ]


def _array(x: Any) -> np.ndarray:
    return (x.detach().double() if x.is_floating_point() else x).numpy()


def _largest(x: np.ndarray, least: float) -> float:
    return np.abs(x[np.isfinite(x)]).max(initial=least)


def _difference(ours: np.ndarray, theirs: np.ndarray, own_error: float = 0) -> str:
    """In words, or nothing if there is none. Infinities and NaNs must be in the same places."""
    kinds = [x.dtype.kind.replace("u", "i") for x in (ours, theirs)]
    if ours.shape != theirs.shape or kinds[0] != kinds[1]:
        return f"{ours.dtype}{list(ours.shape)} for {theirs.dtype}{list(theirs.shape)}"
    close = np.asarray(ours == theirs)
    if kinds[1] == "f":
        scale = _largest(theirs, 1)
        slack = max(ABSOLUTE * scale, min(TIMES_OWN_ERROR * own_error, MOST_ABSOLUTE * scale))
        close = np.asarray(np.isclose(ours, theirs, RELATIVE, slack, equal_nan=True))
    return "" if close.all() else f"{ours[~close][:4]} for {theirs[~close][:4]}"


def _labelled(found: Expected) -> dict[str, Any]:
    results = {f"result {n}": x for n, x in enumerate(found.results)}
    return results | {f"gradient {n}": x for n, x in found.gradients.items()}


def _compared(sample: Sample, found: Expected) -> tuple[str, str]:
    """Where PyTorch's float32 is itself imprecise, its float64 decides."""
    for label, x in _labelled(found).items():
        ours, theirs = np.asarray(x), _array(_labelled(sample.expected)[label])
        if (words := _difference(ours, theirs)) and theirs.dtype.kind == "f":
            with contextlib.suppress(RuntimeError):
                precise = _array(_labelled(sample.by_pytorch(precise=True))[label])
                words = _difference(ours, precise, _largest(np.asarray(theirs - precise), 0))
        if words:
            return "wrong", f"{sample}: {label}: {words}"
    return "right", ""


def _outcomes(samples: list[Sample], options: Any) -> list[tuple[str, str]]:
    """One sample's refusal does not hide what becomes of the others."""
    try:
        computed = _computed(samples, options)
    except Exception as error:
        if len(samples) > 1:
            return [each for sample in samples for each in _outcomes([sample], options)]
        named = isinstance(error, gk.GraphError) and not _NOT_A_REFUSAL.search(str(error))
        words = " ".join(str(error).split("cannot be imported:")[-1].split())[:300]
        return [("refused", words) if named else ("failed", f"{samples[0]}: {type(error).__name__}: {words}")]
    return [_compared(*pair) for pair in zip(samples, computed, strict=True)]


def check(name: str, options: Any) -> tuple[str, str, int, str]:
    """The name, the outcome, the number of samples, and a line about them."""
    start, samples = time.monotonic(), samples_of(name, options.samples)
    packs = (samples[n : n + MOST_IN_A_MODULE] for n in range(0, len(samples), MOST_IN_A_MODULE))
    found = [each for pack in packs for each in _outcomes(pack, options)]
    outcome, why = max(found, key=lambda each: OUTCOMES.index(each[0]), default=("left aside", ""))
    count = sum(each[0] == outcome for each in found)
    return name, outcome, len(found), f"{count} of {len(found)}, {time.monotonic() - start:.1f} s  {why}"


def _prepare() -> None:
    # The reference and the quick mode come from the suite's support.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    operators()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def _checked(names: list[str], options: Any) -> Iterator[tuple[str, str, int, str]]:
    if options.jobs == 1:
        yield from map(functools.partial(check, options=options), names)
        return
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context, _prepare) as pool:
        jobs = {pool.submit(check, name, options): name for name in names}
        for job in concurrent.futures.as_completed(jobs):
            yield (jobs[job], "failed", 0, repr(job.exception())) if job.exception() else job.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="a device, or `reference` for NumPy (default: the best device)")
    parser.add_argument("--quick", action="store_true", help="trace with make_fx, and run on the reference")
    parser.add_argument("--only", default="", metavar="REGEX", help="the operators whose names match")
    parser.add_argument("--operators", type=int, metavar="N", help="a seeded choice of N operators")
    parser.add_argument("--samples", type=int, metavar="N", help="a seeded choice of N samples of each")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="the number of processes")
    options = parser.parse_args()
    options.device = "reference" if options.quick else options.device
    _prepare()
    names = [name for name in operators() if re.search(options.only, name)]
    names = sorted(names, key=lambda name: random.Random(f"order {name}").random())[: options.operators]
    lists, samples = collections.defaultdict(list), 0
    for name, outcome, count, line in _checked(names, options):
        print(f"{outcome:7} {name}: {line}".rstrip(), flush=True)
        lists[outcome].append(name)
        samples += count
    if aside := lists.pop("left aside", None):
        print(f"\nleft aside, as random or not for the CPU: {' '.join(sorted(aside))}")
    for outcome in OUTCOMES[1:]:
        print(f"\n{outcome}: {' '.join(sorted(lists[outcome])) or 'none'}")
    total = sum(map(len, lists.values()))
    share, counts = len(lists["right"]) / max(total, 1), (f"{len(lists[x])} {x}" for x in OUTCOMES)
    where = options.device or "the default device"
    print(f"\nPyTorch {torch.__version__}, on {where}: {samples} samples of {total} operators")
    print(f"{', '.join(counts)}: {share:.1%} are right on every sample")
    # The share means little in a small choice.
    too_few = share < LEAST_RIGHT and not (options.only or options.operators)
    return 1 if lists["wrong"] or lists["failed"] or too_few or not total else 0


if __name__ == "__main__":
    sys.exit(main())
