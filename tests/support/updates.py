"""Running an optimizer's update without a Session."""

import numpy as np

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info, size_info
from gradkiln.ir import reference
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import slots, update_rule
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.training.update import update
from gradkiln.train.optim.traced import rule_of, settings_of

from support.plans import SERIAL

SGD, ADAMW = gk.Optimizer.sgd(0.1), gk.Optimizer.adamw(0.1)
LOSS = slots.output(0)


def rule_for(g, optimizer, ema=False):
    types = {name: size_info.tensor_type(g.parameters[name], {}) for name in parameter_info.trainable(g)}
    return rule_of(optimizer, types, ema)


class Stepper:
    """Applies gradients in the reference. State is rounded to float32 between steps, as on a device."""

    def __init__(self, optimizer, weights, ema_decay=None):
        b, types = Builder(), {name: TensorType(np.shape(value)) for name, value in weights.items()}
        results = {slots.gradient(name): b.slot(slots.gradient(name), types[name]) for name in types}
        results[LOSS] = b.slot("loss", TensorType((1,)))
        self.rule, self.ema_decay = rule_of(optimizer, types, ema_decay is not None), ema_decay
        self.program = read(update(b.finish(results), PassContext(SERIAL, self.rule, LOSS)))
        schema = self.rule.slots()
        self.state = {name: np.full(slot.type.shape, slot.initial or 0) for name, slot in schema.items()}
        for name, value in weights.items():
            self.state[slots.parameter(name)] = self.state[update_rule.average(name)] = value

    def step(self, gradients, optimizer, loss=0.0):
        given = {slots.gradient(name): value for name, value in gradients.items()}
        given |= {update_rule.SETTINGS: settings_of(optimizer, self.rule, self.ema_decay), "loss": loss}
        arrays = reference.trace(self.program, self.state | given)
        self.state |= {slot: arrays[x].astype(x.dtype) for slot, x in self.program.results.items()}
