"""Each side's timed step on an imported model, and the check between them, as jobs for `side_by_side`.

The builds of a whole suite share the card, so none keeps its activations while it waits for its turn.
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import gradkiln as gk
from gradkiln.train.build.compiler import BACKWARD
from gradkiln.train.build.sessions import build_engine
from gradkiln.train.session import engine_of

from benchmarks.common import heaviest
from benchmarks.common.agreement import STEPS, TOLERANCE
from benchmarks.common.imported_models import Batch, Model, Objective
from benchmarks.common.peers import graphed, home
from benchmarks.common.side_by_side import Fields
from benchmarks.common.timing import Runner, microseconds, repeated, steps_in_a_round

Tensors = dict[str, torch.Tensor]

_RATE, _DECAY = 1e-4, 0.01
_ROUND_SECONDS = 0.06
# The length of the check's first SGD step, over all weights.
_STRIDE = 0.1
# A gradient that is zero in exact arithmetic is all rounding, so it shrinks as much as the rounding does.
_ALL_ROUNDING = 100


def _imported(module: Objective, batch: Batch) -> gk.Graph:
    return gk.from_torch(module, batch, named_sizes={})


def of_our_own(network: Callable[[gk.Graph, Any], Any], module: Objective, batch: Batch) -> gk.Graph:
    """`network` makes the module's from `gk.models`, by its config. It gets its labels already shifted."""
    g = gk.Graph()
    ids, labels = (g.input(name, list(batch[name].shape), dtype="int32") for name in ("x", "labels"))
    g.set_outputs([g.cross_entropy_loss(network(g, module.model.config)(ids), labels)])
    batch["labels"] = batch["labels"].roll(-1, 1)
    return g


def _unbound_session(graph: gk.Graph, device: str, optimizer: gk.Optimizer, **keywords: Any) -> gk.Session:
    """With its step compiled. Unlike `build_session`'s, it takes scratch memory only when it first runs."""
    precision = "fp32" if device == "cpu" else "bf16"
    chosen: Any = {"device": device, "precision": precision, "optimizer": optimizer, "tuning": False}
    session = gk.Session(build_engine(graph, chosen | keywords, training=True))
    session.plan()
    return session


def _milliseconds(run: Runner) -> float:
    return microseconds(run, steps_in_a_round(run, _ROUND_SECONDS)) / 1e3


def ours(
    model: Model,
    device: str,
    profile: bool,
    graph_of: Callable[[Objective, Batch], gk.Graph] = _imported,
    **keywords: Any,
) -> Iterator[Fields]:
    (module, batch), start = model.make(), time.perf_counter()
    session = _unbound_session(
        graph_of(module, batch), device, gk.Optimizer.adamw(_RATE, weight_decay=_DECAY), **keywords
    )
    del module
    yield {"build_s": time.perf_counter() - start}
    session.step({name: x.numpy() for name, x in batch.items()})
    yield {
        "first_loss": session.read_loss(),
        "ms": _milliseconds(repeated(session.step, session.wait)),
        "last_loss": session.read_loss(),
        "mib": session.memory_summary().total >> 20,
        "dispatches": len(session.plan().dispatches),
    }
    if profile:
        yield {"kernels": heaviest.of_step(session)}


def pytorch_eager(model: Model) -> Iterator[Fields]:
    module, batch = model.make()
    optimizer = torch.optim.AdamW(_trained(module).values(), _RATE, weight_decay=_DECAY, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        module(**batch).backward()
        optimizer.step()

    yield {"build_s": 0.0}
    yield {"ms": _milliseconds(repeated(step, lambda: None))}


def pytorch_best(model: Model, captured: bool = True, compiled: bool = True) -> Iterator[Fields]:
    """torch.compile under autocast, with fused AdamW, and if `captured` the whole step as one CUDA graph."""
    module, batch = model.make()
    # Autograd remembers a weight's stream, and a capture cannot involve the default one.
    torch.cuda.set_stream(torch.cuda.Stream())
    module, batch = module.cuda(), {name: x.cuda() for name, x in batch.items()}
    start = time.perf_counter()
    forward = torch.compile(module, dynamic=False, disable=not compiled)

    def backward() -> None:
        module.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = forward(**batch)
        loss.backward()

    repeated(backward, torch.cuda.synchronize)(2)
    seconds = time.perf_counter() - start
    module.zero_grad()
    torch.cuda.empty_cache()
    yield {"build_s": seconds}
    torch.cuda.reset_peak_memory_stats()
    weights = _trained(module).values()
    optimizer = torch.optim.AdamW(weights, _RATE, weight_decay=_DECAY, fused=True, capturable=True)

    def step() -> None:
        backward()
        optimizer.step()

    run = graphed(step) if captured else repeated(step, torch.cuda.synchronize)
    yield {"ms": _milliseconds(run), "mib": torch.cuda.max_memory_allocated() >> 20}


def _trained(module: Objective) -> Tensors:
    return {name: x for name, x in module.named_parameters() if x.requires_grad}


def _eager_run(module: Objective, batch: Batch, dtype: torch.dtype, rate: float = 0) -> tuple[Any, ...]:
    """The first gradients, each weight's change over some SGD steps, which are then undone, and the rate."""
    device, narrow = batch["x"].device.type, dtype == torch.bfloat16
    stored = torch.float32 if narrow else dtype
    weights = _trained(module.to(stored))
    batch = {name: x.to(stored) if x.is_floating_point() else x for name, x in batch.items()}
    start, gradients = {name: x.detach().clone() for name, x in weights.items()}, Tensors()
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            loss = module(**batch)
        found = torch.autograd.grad(loss, list(weights.values()))
        gradients = gradients or dict(zip(weights, found, strict=True))
        rate = rate or _STRIDE / float(torch.nn.utils.get_total_norm(found))
        for x, gradient in zip(weights.values(), found, strict=True):
            x.data -= rate * gradient
    changes = {name: x.data - start[name] for name, x in weights.items()}
    for name, x in weights.items():
        x.data.copy_(start[name])
    return gradients, changes, rate


def _norm(x: torch.Tensor) -> float:
    return float(x.double().norm())


def _worst(ours: Tensors, peer: Tensors, exact: Tensors, floors: dict[str, float]) -> tuple[float, str]:
    """Our largest distance from the exact values over the one allowed, and its parameter. NaN is largest."""
    errors = {
        name: _norm(ours[name] - exact[name])
        / max(TOLERANCE * _norm(exact[name]), 2 * _norm(peer[name] - exact[name]), floor)
        for name, floor in floors.items()
    }
    name = max(errors, key=lambda name: (errors[name] != errors[name], errors[name]))
    return errors[name], name


def check(model: Model, device: str) -> Iterator[Fields]:
    """Without dropout, beside eager PyTorch at our precision and at the next higher, which counts as exact.

    Each gradient and each change may be off by 1e-4, or by twice as much as PyTorch's at our precision.
    """
    (module, batch), began = model.make(dropout=False), time.perf_counter()
    session = _unbound_session(_imported(module, batch), device, gk.Optimizer.sgd(1.0))
    engine = engine_of(session)
    engine.compiler.plan(
        engine.entry(BACKWARD, engine.all_outputs, engine.known_types()), engine.state.schema
    )
    yield {"build_s": time.perf_counter() - began}

    torch.backends.cudnn.allow_tf32 = False
    where = home(device)
    module, there = module.to(where), {name: x.to(where) for name, x in batch.items()}
    coarse, fine = (torch.float32, torch.float64) if device == "cpu" else (torch.bfloat16, torch.float32)
    exact_gradients, exact_changes, rate = _eager_run(module, there, fine)
    peer_gradients, peer_changes, _ = _eager_run(module, there, coarse, rate)
    start = {name: x.data for name, x in _trained(module).items()}
    torch.cuda.empty_cache()

    session.set_learning_rate(rate)
    for name, x in batch.items():
        session.set_input(name, x.numpy())
    session.backward()
    gradients = {name: torch.tensor(session.read_param_grad(name), device=where) for name in start}
    repeated(session.step, session.wait)(STEPS)
    changes = {name: torch.tensor(session.read_param(name), device=where) - x for name, x in start.items()}

    names = [n for n, x in exact_gradients.items() if not _norm(peer_gradients[n]) > _ALL_ROUNDING * _norm(x)]
    # A change is known only to its weight's last place.
    last_places = {n: torch.finfo().eps * _norm(start[n]) + sys.float_info.min for n in names}
    gradient = _worst(gradients, peer_gradients, exact_gradients, dict.fromkeys(names, sys.float_info.min))
    change = _worst(changes, peer_changes, exact_changes, last_places)
    yield {
        "agrees": gradient[0] <= 1 and change[0] <= 1,
        "gradient_error_over_allowed": gradient,
        "change_error_over_allowed": change,
        "compared": len(names),
        "zero_in_exact_arithmetic": len(start) - len(names),
    }
