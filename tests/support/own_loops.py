"""Running one PyTorch script with and without `gk.compile`, and comparing what each leaves."""

import copy

import torch

import gradkiln as gk
from gradkiln.train.pytorch import variant


class EagerStep:
    """The lines that a compiled step stands for."""

    def __init__(self, model, optimizer, loss=None, *, clip=None, accumulate=1, **_):
        self.model, self.loss, self.clip, self.accumulate, self.calls = model, loss, clip, accumulate, 0
        self.optimizers = optimizer if isinstance(optimizer, list) else [optimizer]

    def result(self, *args, **kwargs):
        if self.loss:
            return self.loss(self.model, *args, **kwargs)
        result = self.model(*args, **kwargs)
        return result if isinstance(result, torch.Tensor) else result.loss

    def __call__(self, *args, **kwargs):
        for optimizer in self.optimizers if self.calls % self.accumulate == 0 else ():
            optimizer.zero_grad()
        result = self.result(*args, **kwargs)
        ((result[0] if isinstance(result, tuple) else result) / self.accumulate).backward()
        self.calls += 1
        if self.calls % self.accumulate == 0:
            if self.clip:
                groups = [group for each in self.optimizers for group in each.param_groups]
                torch.nn.utils.clip_grad_norm_([x for group in groups for x in group["params"]], self.clip)
            for optimizer in self.optimizers:
                optimizer.step()
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), result)

    def evaluate(self, *args, **kwargs):
        modes = {each: each.training for each in self.model.modules()}
        self.model.eval()
        with torch.no_grad():
            result = self.result(*args, **kwargs)
        for each, mode in modes.items():
            each.training = mode
        return result

    def sync(self):
        pass


def compiled_on(device, **keywords):
    return lambda *args, **own: gk.compile(*args, device=device, **keywords, **own)


def snapshot(*holders):
    return copy.deepcopy([each.state_dict() for each in holders])


def assert_alike(found, wanted, tolerance=2e-5, where="result"):
    """A tensor may be off by that share of its norm. Everything else is equal."""
    if isinstance(wanted, torch.Tensor):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), where
        error, size = (found.double() - wanted.double()).norm(), wanted.double().norm()
        assert error <= tolerance * size * wanted.is_floating_point() + 1e-9, f"{where}: {error} of {size}"
    elif isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), where
        for key in wanted:
            assert_alike(found[key], wanted[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(wanted, list | tuple):
        assert len(found) == len(wanted), where
        for n, pair in enumerate(zip(found, wanted, strict=True)):
            assert_alike(*pair, tolerance, f"{where}[{n}]")
    else:
        assert found == wanted, where


def assert_same_script(script, device, tolerance=2e-5, **keywords):
    """`script` takes the function that makes its steps, and yields whatever is to be compared."""
    runs = []
    for make_step in (EagerStep, compiled_on(device, **keywords)):
        torch.manual_seed(0)
        runs.append(list(script(make_step)))
    assert runs[0]
    assert_alike(runs[1], runs[0], tolerance)


def counted_traces(monkeypatch):
    """A list that gets the named axes of each trace that succeeds."""
    made, trace = [], variant.live_graph
    monkeypatch.setattr(variant, "live_graph", lambda *args: (trace(*args), made.append(args[1]))[0])
    return made
