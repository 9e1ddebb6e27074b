"""Builds in every way, and prints for each the numbers, what was compiled and the compilers imported."""

import json
import logging
import sys

import numpy as np

import gradkiln as gk

from support.train import regression, samples


def sessions(device):
    options = {"device": device, "precision": "bf16", "optimizer": gk.Optimizer.adam(0.1)}
    session = gk.build_session(regression(), **options)
    history = gk.Trainer(session).train(gk.DataLoader(samples(22), batch_size=4), 1)
    inference = gk.build_inference_session(regression(), device=device, share=session)
    return [history.final_loss(), *inference.run(samples(), outputs=["pred"])[0].ravel().tolist()]


def pytorch(device, loss=0):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Tanh())
    x = torch.randn(3, 4)

    def both(x):
        y = model(x)
        return y.sum(), y.exp().mean()

    from gradkiln.train.pytorch.backend import backend

    found = []
    for function in (both, torch.compile(both, backend=backend)):
        model.zero_grad()
        function(x)[loss].backward()
        found.append(model[0].weight.grad.numpy())
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = gk.compile(model, optimizer, lambda model, x: model(x).square().mean(), device=device)
    return [*found[1].ravel().tolist(), step(x).item(), step(x).item()]


def another_loss(device):
    """The same forward pass, with a backward pass that it has not needed before."""
    return pytorch(device, 1)


class Compilations(logging.Handler):
    def __init__(self):
        super().__init__()
        self.names = []

    def emit(self, record):
        if record.msg.startswith("compiled "):
            self.names.append(record.args[0])


if __name__ == "__main__":
    log, heard = logging.getLogger("gradkiln"), Compilations()
    log.addHandler(heard)
    log.setLevel(logging.INFO)
    for name in sys.argv[2:]:
        numbers, compiled, heard.names = globals()[name](sys.argv[1]), heard.names, []
        imported = [name for name in ("tvm", "egglog.bindings") if name in sys.modules]
        print(json.dumps({"numbers": numbers, "compiled": compiled, "imported": imported}))
