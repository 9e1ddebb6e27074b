import dataclasses
import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend import models
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import ShapeError
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.training.autodiff import autodiff

from support.models import CASES, Pair, distance
from support.plans import BRANCHING, SERIAL, plan_of
from support.updates import ADAMW, rule_for


def lowered(g):
    return lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g))


@pytest.mark.parametrize("case", CASES)
def test_the_reference_gradients_are_pytorchs(case):
    pair = Pair(case)
    batch = pair.batch()
    given = {slots.parameter(name): x for name, x in pair.weights.items()}
    given |= {slots.input(name): x for name, x in batch.items()}
    got = reference.run(autodiff(lowered(pair.graph), PassContext(SERIAL)), given)
    for name, expected in pair.gradients(batch).items():
        assert distance(got[slots.gradient(name)], expected) < 1e-5, name


@pytest.mark.parametrize("case", ["gpt", "llama", "resnet", "unet"])
def test_training_agrees_with_pytorch(case, device):
    pair, rate = Pair(case), 0.2
    session = gk.build_session(pair.graph, device=device, optimizer=gk.Optimizer.sgd(rate))
    for name, x in pair.weights.items():
        session.set_parameter(name, x)
    for step in range(3):
        batch = pair.batch()
        gradients = pair.gradients(batch)
        session.step(batch)
        # The first step shows the gradients, with no second plan to compile.
        for name in gradients if step == 0 else ():
            got = (pair.weights[name] - session.read_param(name)) / rate
            assert distance(got, gradients[name]) < 1e-4, name
        for name, gradient in gradients.items():
            pair.twin[name].detach().numpy()[...] -= rate * gradient
    for name, start in pair.weights.items():
        if name in gradients or "running" in name:
            expected = pair.twin[name].detach().numpy() - start
            assert distance(session.read_param(name) - start, expected) < 1e-4, name


@pytest.mark.parametrize(
    ("model", "config", "count"),
    [
        (models.Gpt2, models.GPT2, 124_439_808),
        (models.Llama, models.SMOLLM2_135M, 134_515_008),
        (models.ResNet, models.RESNET18, 11_689_512),
        (models.ResNet, models.RESNET50, 25_557_032),
    ],
)
def test_the_standard_sizes_have_their_known_parameter_counts(model, config, count):
    g = gk.Graph()
    model(g, config)
    assert sum(math.prod(g.parameters[name].shape) for name in parameter_info.trainable(g)) == count


def test_repeated_layers_share_their_kernels():
    model, config, *_ = CASES["llama"]
    kernels, launches = [], []
    for layers in (3, 9):
        g = gk.Graph()
        ids = g.input("ids", [4, 8], "int32")
        g.set_outputs([g.cross_entropy_loss(model(g, dataclasses.replace(config, layers=layers))(ids), ids)])
        module = run_passes(lowered(g), PassContext(BRANCHING, rule_for(g, ADAMW)))
        _, distinct = plan_of(module, BRANCHING)
        kernels.append(len({kernel for launch in distinct for kernel in launch}))
        launches.append(len(distinct))
    # Fusion may break a tie differently in one layer than in another.
    assert kernels[1] <= 1.2 * kernels[0]
    assert launches[1] <= 1.2 * launches[0]


def test_models_take_named_sizes():
    g = gk.Graph()
    ids, images = g.input("ids", ["batch", "seq"], "int32"), g.input("images", ["batch", 3, 32, 32])
    assert models.Gpt2(g, CASES["gpt"][1])(ids).shape == ("batch", "seq", 23)
    assert models.Llama(g, CASES["llama"][1])(ids).shape == ("batch", "seq", 23)
    assert models.ResNet(g)(images).shape == ("batch", 1000)
    assert models.UNet(g, models.UNetConfig(3))(images, g.random_int(0, 9, ["batch"])).shape == images.shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g: models.Gpt2(g, CASES["gpt"][1])(g.input("x", [2, 10], "int32")), "at most context=9"),
        (lambda g: models.Llama(g, models.GPT2), "needs a LlamaConfig"),
        (lambda g: models.UNet(g)(g.input("x", [2, 1, 30, 28]), g.constant(np.ones(2))), "divide by 4"),
        (lambda g: models.UNet(g)(g.input("x", [2, 1, 28, 28]), g.constant(np.ones(1))), "each image"),
    ],
)
def test_what_does_not_fit_a_model_is_named(make, message):
    with pytest.raises(ShapeError, match=message):
        make(gk.Graph())
