"""Models to import, and comparisons of an imported Graph with its source."""

import copy
import warnings

import numpy as np
import torch
from torch import nn

from gradkiln.frontend.analysis import graph_info, parameter_info
from gradkiln.frontend.analysis.traversal import ordered
from gradkiln.ir.state import slots

from support.operators import assert_close, run_slots


class Lambda(nn.Module):
    """`function(module, *inputs)`, with the parts given by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomised(module, seed=0):
    """With no weight left at zero or one, since exporters merge equal ones."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, x in module.state_dict().items():
            if x.is_floating_point():
                noise = torch.rand(x.shape, generator=generator)
                x.copy_(noise + 0.5 if "running_var" in name else (noise - 0.5))
    return module


def exported(module, inputs, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, path, verbose=False, **options)
    return path


def outputs_of(g):
    return graph_info.output_tensors(g)


def methods_used(g, training=False):
    """The Graph methods that made its nodes."""
    return {node._operator for node in ordered(g, outputs_of(g), training)}


def evaluated(g, inputs, training=False):
    arrays = {name: np.asarray(x) for name, x in zip(g.inputs, inputs, strict=True)}
    written = run_slots(g, arrays, training=training)
    return [written[slots.output(index)] for index in range(len(g.outputs))]


def _results(module, inputs):
    found = module(*(x.double() if x.is_floating_point() else x for x in inputs))
    found = (
        found.values() if isinstance(found, dict) else found if isinstance(found, list | tuple) else [found]
    )
    return [x for x in found if isinstance(x, torch.Tensor)]


def assert_evaluates_alike(g, module, inputs, tolerance=1e-5):
    expected = _results(copy.deepcopy(module).double().eval(), inputs)
    for number, pair in enumerate(zip(evaluated(g, inputs), expected, strict=True)):
        assert_close(pair[0], pair[1].detach().numpy(), tolerance, f"output {number}")


def assert_trains_alike(g, module, inputs, tolerance=1e-5):
    """The gradients of a random mix of the outputs, and the new running statistics, by PyTorch's names."""
    twin, g = copy.deepcopy(module).double().train(), graph_info.snapshot(g)
    theirs, ours = 0, 0
    for number, (result, output) in enumerate(zip(_results(twin, inputs), outputs_of(g), strict=True)):
        mix = np.random.default_rng(number).normal(size=result.shape).astype("float32")
        theirs = theirs + (result * torch.tensor(mix)).sum()
        ours = ours + g.sum_all(g.cast(output, "float32") * g.input(f"mix {number}", output.shape))
        inputs = [*inputs, mix]
    theirs.backward()
    g.set_outputs([ours])
    trained = {name: x for name, x in twin.named_parameters() if x.requires_grad}
    assert set(parameter_info.trainable(g)) == set(trained)
    written = run_slots(
        g, {name: np.asarray(x) for name, x in zip(g.inputs, inputs, strict=True)}, wrt=list(trained)
    )
    for name, x in trained.items():
        gradient = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
        assert_close(written[slots.gradient(name)], gradient, tolerance, f"gradient of {name}")
    return {
        name: (written.get(slots.parameter(name)), x.numpy())
        for name, x in twin.named_buffers()
        if "running" in name
    }
