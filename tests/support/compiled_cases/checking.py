"""How a script is run and compared, and what several of them share."""

import functools

import torch

from gradkiln.train.pytorch.backend import backend

compiled = functools.partial(torch.compile, backend=backend)


CASES = {}


def case(script=None, *, tolerance=2e-5):
    if script is None:
        return functools.partial(case, tolerance=tolerance)
    CASES[script.__name__] = script, tolerance
    return script


def check(script, tolerance=2e-5):
    seen = []
    for compile in (lambda function, **_: function, compiled):
        torch.compiler.reset()
        torch.manual_seed(0)
        seen.append(script(compile))
    wanted, got = (torch.utils._pytree.tree_leaves(each) for each in seen)
    for number, (x, y) in enumerate(zip(got, wanted, strict=True)):
        if not isinstance(y, torch.Tensor):
            assert x == y, number
            continue
        assert x.requires_grad == y.requires_grad, number
        size = float(y.detach().double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        bound = tolerance * max(size, 0.01) * y.is_floating_point()
        torch.testing.assert_close(
            x, y, rtol=0, atol=bound, equal_nan=True, msg=lambda m, n=number: f"{n}: {m}"
        )


def leaf(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()


def gradients(model):
    return [x.grad for x in model.parameters()]


def train(model, loss_of, batches, lr=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.01), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(*batch))
        losses[-1].backward()
        optimizer.step()
    return losses, dict(model.state_dict())
