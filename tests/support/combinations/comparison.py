"""Holds what the ranks of a draw saw against PyTorch. Each update starts from the weights that they had."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from gradkiln.frontend.analysis import parameter_info

from ..launch import launch
from ..paths import TESTS
from . import module, twin
from .draws import DROPOUT, IGNORED
from .model import graph_of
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


def _observed_by_ranks(draw, folder):
    if draw.rank_count == 1:
        return [observed(draw, folder)]
    program, variables = (
        TESTS / "programs" / "combined_rank.py",
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    done = launch(program, json.dumps(vars(draw)), folder, env=variables)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
    return [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(draw.rank_count)]


def _seen_by_ranks(draw):
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        return list(map(_by_label, _observed_by_ranks(draw, Path(folder))))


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


def _initial(draw):
    """The values as they were declared, and the names of those that are stored."""
    if draw.source != "graph":
        return module.initial_values(draw), module.stored_names(draw)
    g = graph_of(draw)
    values = {name: parameter_info.initial_value(g, name, draw.seed) for name in g.parameters}
    return values, list(parameter_info.storages(g))


def _start(draw, weights, initial, stored):
    for name in initial.keys() & weights.keys():
        if ".lora_B." not in name:
            error = STORAGE_ERRORS[draw.storage if name in stored else None]
            yield from _off(f"the initial {name}", weights[name], initial[name], error)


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
        self._optimizers = [
            twin.optimizer_of(draw, [each], twin.is_muon(draw, name)) for each in self._weights
        ]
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


def _is_statistic(name):
    return name.startswith("conv.norm.") and not name.endswith(("weight", "bias"))


def _step(draw, w, ranks, step):
    """Yields what is wrong, and returns the ranks' loss with how much it counts in its update."""
    seen, batches = [x[f"outputs {step}"] for x in ranks], [draw.batch(step, n) for n in range(len(ranks))]
    before, after = (ranks[0][f"weights {n}"] for n in (step, step + 1))
    moved = [
        {name: torch.tensor(x).double() for name, x in before.items() if _is_statistic(name)} for _ in ranks
    ]
    wanted = [twin.forward(draw, w | own, *given) for own, *given in zip(moved, batches, seen, strict=True)]
    counts, tolerance = [int((x["labels"] != IGNORED).sum()) for x in batches], TOLERANCES[draw.precision]
    loss = sum(want["loss"] * count for want, count in zip(wanted, counts, strict=True)) / sum(counts)
    for got, want in zip(seen, wanted, strict=True):
        yield from _off(f"the loss of step {step}", got["loss"], loss, tolerance / 10)
        yield from _outputs(draw, f"of step {step}", got, want)
    samples = [len(x["labels"]) for x in batches]
    for name in moved[0]:
        mean = sum(own[name] * count for own, count in zip(moved, samples, strict=True)) / sum(samples)
        yield from _off(f"{name} after step {step}", after[name], mean, tolerance)
    return loss, 1 if draw.is_script else sum(counts)


def _eager_gradients(draw, w, ranks, steps):
    total = weight = 0
    for step in steps:
        loss, count = yield from _step(draw, w, ranks, step)
        total, weight = total + loss * count, weight + count
    (total / weight).backward()


def _gradients_without_recomputation(draw, w, ranks, steps):
    """PyTorch cannot know hidden masks, so the gradients come from a plainer run that draws the same."""
    plain = draw.revealing_gradients()
    seen = _seen_by_ranks(plain)[0]
    for step in steps:
        yield from _outputs(draw, f"of step {step}", ranks[0][f"outputs {step}"], seen[f"outputs {step}"])
        losses = (each[f"outputs {step}"]["loss"] for each in (ranks[0], seen))
        yield from _off(f"the loss of step {step}", *losses, TOLERANCES[draw.precision] / 10)
    for name, x in w.items():
        x.grad = (x.detach() - torch.tensor(seen[f"weights {plain.steps}"][name])) / plain.rate


def _masks(ranks):
    masks = [x["dropped"] != 0 for seen in ranks for label, x in seen.items() if label.startswith("outputs")]
    kept = np.concatenate([mask.ravel() for mask in masks])
    if abs(kept.mean() - (1 - DROPOUT)) > 5 * (DROPOUT * (1 - DROPOUT) / kept.size) ** 0.5:
        yield f"dropout kept {kept.mean():.3f} of {kept.size} elements"
    if len({mask[0, :2].tobytes() for mask in masks}) < len(masks):
        yield "two steps or ranks drew the same mask"


def _training(draw, ranks, stored):
    weights = [ranks[0][f"weights {step}"] for step in range(draw.steps + 1)]
    names = [name for name in weights[0] if not _is_statistic(name)]
    trained = [name for name in names if (".lora_" in name if draw.lora else name not in stored)]
    updates = {name: _Updates(draw, name, weights[0][name].shape) for name in trained}
    for step in range(draw.steps):
        still = [name for name in names if (step + 1) % draw.accumulation or name not in updates]
        yield from _unequal(f"after step {step}", weights[step + 1], {x: weights[step][x] for x in still})
    hidden = draw.dropout == "hidden"
    for first in range(0, 1 if hidden else draw.steps, draw.accumulation):
        w, end = _tensors(weights[first]), first + draw.accumulation
        gradients = _gradients_without_recomputation if hidden else _eager_gradients
        yield from gradients(draw, w, ranks, range(first, end))
        if draw.clip:
            torch.nn.utils.clip_grad_norm_([w[name] for name in updates], draw.clip)
        for name, update in updates.items():
            yield from update.mismatches(
                f"the change of {name} in step {end - 1}", w[name], weights[end][name]
            )


def mismatches(draw):
    """A line for each result that is wrong."""
    ranks, (initial, stored) = _seen_by_ranks(draw), _initial(draw)
    inferred, last = ranks[0]["inferred"], ranks[0][f"weights {draw.steps}"]
    trained = {name: torch.tensor(x).double() for name, x in last.items()}
    want = twin.forward(draw, trained, draw.batch(draw.steps, 0), inferred, training=False)
    return [
        *_start(draw, ranks[0]["weights 0"], initial, stored),
        *_training(draw, ranks, stored),
        *_bits(ranks),
        *(_masks(ranks) if draw.dropout == "shown" else ()),
        *_outputs(draw, f"at {draw.last_shape} after training", inferred, want),
    ]
