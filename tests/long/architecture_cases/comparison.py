"""Imports one case with its dropout on, and compares it with PyTorch in float64 once that is off."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gradkiln as gk
from gradkiln.frontend.analysis import graph_info, parameter_info, size_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.state import slots
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.train.pytorch.backend import backend

from .cases import Case, Inputs

TOLERANCE = 1e-4
# A compiled step may also be this many times as far off as PyTorch's own is in float32.
ROUNDING_FACTOR = 10
# A ReLU's input that rounds to the other side of zero moves the gradients by far more than the rounding did.
# That does not recur on other inputs, as a fault would.
COMPILED_DRAWS = 3
LOSS = "the loss"
# In place of a device's name.
BACK_END = "torch.compile"

Values = dict[str, np.ndarray]


class DisagreementError(Exception):
    pass


def _switch_off_dropout(module: Any) -> None:
    """Libraries keep the rates in layers, in attributes and in configs."""
    for part in module.modules():
        is_layer = "Drop" in type(part).__name__ or type(part).__name__ == "StochasticDepth"
        for holder in (part, vars(part).get("config")):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and ("drop" in name or (is_layer and name == "p")):
                    setattr(holder, name, 0.0)


def _pytorch(module: Any, inputs: Inputs, dtype: Any, compiled: bool = False) -> Values:
    module = copy.deepcopy(module).to(dtype)
    if dtype is torch.float64 and getattr(getattr(module, "config", None), "num_experts_per_tok", 0):
        # PyTorch has no grouped product in float64.
        module.set_experts_implementation("eager")
    if compiled:
        torch.compiler.reset()
        module.compile(backend=backend)
    inputs = {name: x.to(dtype) if _is_float(x) else x for name, x in inputs.items()}
    torch.set_default_dtype(dtype)
    try:
        loss = module(**inputs)["loss"]
        loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)
    found = {LOSS: loss.detach().numpy()}
    for name, x in module.named_parameters():
        if x.requires_grad:
            found[name] = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
    return found


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _imported(module: Any, inputs: Inputs) -> gk.Graph:
    g = gk.from_torch(module, inputs)
    g.set_outputs([graph_info.output_tensors(g)[graph_info.output_names(g).index("loss")]])
    return g


def _arrays(g: gk.Graph, inputs: Inputs) -> Values:
    return {name: inputs[name].numpy() for name in g.inputs}


def _on_reference(g: gk.Graph, inputs: Inputs) -> Values:
    arrays, trained = _arrays(g, inputs), list(parameter_info.trainable(g))
    sizes = size_info.match_sizes(g, {name: array.shape for name, array in arrays.items()})
    module = autodiff(lower(g, sizes=sizes, training=True, outputs=[0], loss=0, wrt=trained))
    state: dict[str, Any] = {slots.SEED: 0, slots.DRAWS: 0, slots.FAULT: 0}
    state |= {slots.parameter(name): parameter_info.initial_value(g, name, 0) for name in g.parameters}
    written = reference.run(module, state | {slots.input(name): array for name, array in arrays.items()})
    return {LOSS: written[slots.output(0)]} | {name: written[slots.gradient(name)] for name in trained}


def _distances(found: Values, expected: Values) -> dict[str, float]:
    """Norms, over that of the expected tensor. A gradient that is all but zero is held against the others."""
    if found.keys() != expected.keys():
        raise DisagreementError(f"only one of the two trains {min(found.keys() ^ expected.keys())}")
    norms = {name: float(np.linalg.norm(x)) for name, x in expected.items()}
    floor = 0.01 * float(np.mean([norm for name, norm in norms.items() if name != LOSS]))
    return {
        name: float(np.linalg.norm(found[name] - x))
        / (norms[name] if name == LOSS else max(norms[name], floor))
        for name, x in expected.items()
    }


def _draws(inputs: Inputs) -> Iterator[Inputs]:
    yield inputs
    for _ in range(COMPILED_DRAWS - 1):
        yield {name: torch.randn_like(x) if _is_float(x) else x for name, x in inputs.items()}


def _beyond(distances: dict[str, float], rounding: dict[str, float]) -> list[str]:
    allowed = {name: max(TOLERANCE, ROUNDING_FACTOR * rounding.get(name, 0)) for name in distances}
    return [f"{name} is off by {off:.1e}" for name, off in distances.items() if not off <= allowed[name]]


def _compare_compiled(
    g: gk.Graph, module: Any, inputs: Inputs, device: str
) -> tuple[dict[str, float], list[str]]:
    with gk.build_session(g, device=device) as session:
        for drawn in _draws(inputs):
            session.backward(_arrays(g, drawn))
            found = {name: session.read_param_grad(name) for name in parameter_info.trainable(g)}
            expected = _pytorch(module, drawn, torch.float64)
            distances = _distances(found | {LOSS: np.asarray(session.read_loss())}, expected)
            faults = _beyond(distances, _distances(_pytorch(module, drawn, torch.float32), expected))
            if not faults:
                break
    return distances, faults


def _compare_back_end(module: Any, inputs: Inputs) -> tuple[dict[str, float], list[str]]:
    expected = _pytorch(module, inputs, torch.float64)
    distances = _distances(_pytorch(module, inputs, torch.float32, compiled=True), expected)
    return distances, _beyond(distances, _distances(_pytorch(module, inputs, torch.float32), expected))


def _draws_at_random(module: Any, inputs: Inputs) -> bool:
    before = torch.get_rng_state()
    _pytorch(module, inputs, torch.float32)
    return not torch.equal(before, torch.get_rng_state())


def compare(case: Case, device: str | None) -> float:
    """The largest distance of the loss or of any gradient. With no device, it is the NumPy reference's."""
    torch.manual_seed(0)
    module, inputs = case.make()
    module.train()
    with torch.no_grad():
        # A fresh model's zeros, as in a layer scale, would hide whole branches.
        for weights in module.parameters():
            weights += 0.05 * torch.randn_like(weights)
    if _draws_at_random(module, inputs):
        if device == BACK_END:
            dropped = _pytorch(module, inputs, torch.float32, compiled=True)
        else:
            dropped = _on_reference(_imported(module, inputs), inputs)
        if not all(np.isfinite(x).all() for x in dropped.values()):
            raise DisagreementError("with dropout on, the loss or a gradient is not finite")
        _switch_off_dropout(module)
    if device == BACK_END:
        distances, faults = _compare_back_end(module, inputs)
    elif device is None:
        found = _on_reference(_imported(module, inputs), inputs)
        distances = _distances(found, _pytorch(module, inputs, torch.float64))
        faults = _beyond(distances, {})
    else:
        distances, faults = _compare_compiled(_imported(module, inputs), module, inputs, device)
    if faults:
        raise DisagreementError(f"{faults[0]}, and {len(faults) - 1} more of {len(distances)} are off")
    return max(distances.values())
