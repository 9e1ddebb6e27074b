"""Holds what the ranks of a draw saw against PyTorch. Each update starts from the weights that they had."""

import contextlib
import json
import os
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np

from gradkiln.frontend.analysis import parameter_info

from ..cuda_emulator import emulated
from ..launch import launch
from ..paths import TESTS
from . import twin
from .draws import EMULATED
from .model import BALANCE, balances, graph_of
from .training import observed
from .twin import torch

# Those of `gk.check`, in relative norm.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
# How far each storage may take normal or uniform numbers from their values.
STORAGE_ERRORS = {None: 0, "fp16": 5e-4, "bf16": 4e-3, "int8": 1e-2, "nf4": 0.13}


def _by_label(seen):
    groups = defaultdict(dict)
    for key, array in seen.items():
        label, name = key.split("/")
        groups[label][name] = array
    return dict(groups)


def _seen_by_ranks(draw, folder):
    if draw.rank_count == 1:
        return [observed(draw, folder)]
    program, variables = (
        TESTS / "programs" / "combined_rank.py",
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    done = launch(program, draw.seed, json.dumps(draw.features), folder, env=variables)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
    return [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(draw.rank_count)]


def _off(what, got, want, tolerance, slack=0.0):
    got, want = (torch.as_tensor(x).detach().double() for x in (got, want))
    if got.shape != want.shape:
        yield f"{what} has the shape {list(got.shape)}, not {list(want.shape)}"
    elif not (distance := (got - want).norm()) <= (allowed := tolerance * want.norm() + slack):
        yield f"{what} is off by {distance:.2g} of {want.norm():.2g}, where {allowed:.2g} is allowed"


def _unequal(what, got, want):
    return [f"{what}: {name} differs" for name in want if not np.array_equal(got[name], want[name])]


def _tensors(arrays):
    return {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in arrays.items()}


def _bits(ranks):
    """What must agree exactly: resumed and unbroken runs, and the ranks' weights."""
    for seen in ranks:
        for label, arrays in seen.items():
            if label.startswith("resumed "):
                yield from _unequal(label, arrays, seen[label.removeprefix("resumed ")])
            elif label.startswith("weights"):
                yield from _unequal(f"the ranks' {label}", arrays, ranks[0][label])


def _start(draw, g, weights):
    storages = parameter_info.storages(g)
    for name in (name for name in weights if ".lora_B." not in name):
        declared = parameter_info.initial_value(g, name, draw.seed)
        yield from _off(f"the initial {name}", weights[name], declared, STORAGE_ERRORS[storages.get(name)])


def _outputs(draw, what, seen, want):
    for name in seen.keys() - {"loss"}:
        yield from _off(f"{name} {what}", seen[name], want[name], TOLERANCES[draw.precision])


class _Updates:
    """Three optimizers for each weight. Two get gradients that err by the tolerance, in opposite ways, and
    their distance is allowed for: Adam and Lion make much of an error in a gradient near zero."""

    def __init__(self, draw, name, shape):
        self._tolerance = TOLERANCES[draw.precision]
        # Muon rounds to bfloat16 in any precision.
        self._own_tolerance = TOLERANCES["bf16"] if twin.is_muon(draw, name) else self._tolerance
        self._weights = [torch.zeros(shape, dtype=torch.float64) for _ in range(3)]
        self._optimizers = [twin.optimizer_of(draw, name, each) for each in self._weights]
        self._signs = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], shape))

    def mismatches(self, what, before, after):
        start, gradient = before.detach(), before.grad
        typical = gradient.square().mean().sqrt() * (gradient != 0)
        error = self._tolerance * (typical + gradient.abs()) * self._signs
        for weight, optimizer, way in zip(self._weights, self._optimizers, (0, 1, -1), strict=True):
            weight.copy_(start).grad = gradient + way * error
            optimizer.step()
        want, high, low = self._weights
        slack = torch.maximum((high - want).abs(), (low - want).abs()).norm() + 2**-23 * start.norm()
        return _off(what, torch.tensor(after) - start, want - start, self._own_tolerance, slack)


def _training(draw, g, ranks):
    weights = [ranks[0][f"weights {step}"] for step in range(draw.steps + 1)]
    updates = {name: _Updates(draw, name, weights[0][name].shape) for name in parameter_info.trainable(g)}
    for first in range(0, draw.steps, draw.accumulation):
        w, total, count, end = _tensors(weights[first]), 0, 0, first + draw.accumulation
        for step in range(first, end):
            seen = [each[f"outputs {step}"] for each in ranks]
            wanted = [twin.forward(draw, w, draw.batch(step, n), x.get("routed")) for n, x in enumerate(seen)]
            losses, labels = (sum(each[name] for each in wanted) for name in ("total", "count"))
            losses = losses + (BALANCE * wanted[0]["imbalance"] * labels if balances(draw) else 0)
            total, count = total + losses, count + labels
            for got, want in zip(seen, wanted, strict=True):
                yield from _off(
                    f"the loss of step {step}", got["loss"], losses / labels, TOLERANCES[draw.precision] / 10
                )
                yield from _outputs(draw, f"of step {step}", got, want)
            still = {name: x for name, x in weights[step].items() if step < end - 1 or name not in updates}
            yield from _unequal(f"after step {step}", weights[step + 1], still)
        (total / count).backward()
        if draw.clip:
            torch.nn.utils.clip_grad_norm_([w[name] for name in updates], draw.clip)
        for name, update in updates.items():
            yield from update.mismatches(
                f"the change of {name} in step {end - 1}", w[name], weights[end][name]
            )


def mismatches(draw):
    """A line for each result that is wrong."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = list(map(_by_label, _seen_by_ranks(draw, Path(folder))))
    g, inferred, trained = graph_of(draw), ranks[0]["inferred"], _tensors(ranks[0][f"weights {draw.steps}"])
    want = twin.forward(draw, trained, draw.batch(draw.steps, 0), inferred.get("routed"))
    return [
        *_start(draw, g, ranks[0]["weights 0"]),
        *_training(draw, g, ranks),
        *_bits(ranks),
        *_outputs(draw, f"at {draw.last_shape} after training", inferred, want),
    ]


def failure(draw):
    try:
        with emulated(EMULATED) if EMULATED else contextlib.nullcontext():
            found = mismatches(draw)[:5]
    except Exception:
        found = [traceback.format_exc(limit=-5)[-2200:]]
    return "\n".join([str(draw), *found]) if found else ""
