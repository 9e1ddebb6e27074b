"""A PyTorch script with `gk.compile` or the back end, behind the methods of a Session that a draw calls."""

import contextlib
import copy
from unittest import mock

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.train.distributed import job

from .draws import BOUNDS
from .module import HALVES, NAMED, imported, module_of, tensors_of, torch
from .twin import is_muon, optimizer_of


def _loss(model, ids, labels):
    outputs = model(ids, labels)
    return outputs["loss"], outputs


class _BackEndStep:
    """The lines that `gk.compile` stands for, around a model that `torch.compile` was given."""

    def __init__(self, draw, model, optimizers):
        self._draw, self._model, self._optimizers, self._calls = draw, model, optimizers, 0
        self._scaler = torch.amp.GradScaler("cpu", 4096.0, enabled=draw.precision == "fp16")
        options = {"bounds": "exact"} if draw.sizes == "exact" else None
        dynamic = draw.sizes == "bounds" or None
        model.compile(backend="gradkiln", fullgraph=True, dynamic=dynamic, options=options)

    def _forward(self, **batch):
        half, device = HALVES.get(self._draw.precision), open_device(self._draw.device)
        with (
            torch.autocast("cpu", half, enabled=bool(half)),
            # Dynamo cannot check a symbolic dropout rate inside a scan.
            torch._dynamo.config.patch(allow_rnn=True, specialize_float=self._draw.loop == "scan"),
            mock.patch("gradkiln.train.pytorch.backend.compiled.device_of", return_value=device),
        ):
            return _loss(self._model, **batch)

    def __call__(self, **batch):
        draw, scaler, result = self._draw, self._scaler, self._forward(**batch)
        scaler.scale(result[0] / draw.accumulation).backward()
        self._calls += 1
        if self._calls % draw.accumulation == 0:
            for optimizer in self._optimizers:
                scaler.unscale_(optimizer)
            if draw.clip:
                torch.nn.utils.clip_grad_norm_(self._model.parameters(), draw.clip)
            for optimizer in self._optimizers:
                scaler.step(optimizer)
            scaler.update()
            self._model.zero_grad()
        return result

    def evaluate(self, **batch):
        self._model.eval()
        with torch.no_grad():
            return self._forward(**batch)


def _compiled_step(draw, model, optimizers):
    keywords = {"bounds": "exact"} if draw.sizes == "exact" else {}
    # Automatic bounds depend on the batches so far, which a resumed run has not seen.
    if draw.sizes == "bounds" and (draw.resume or draw.seed % 3 == 0):
        keywords = {"named_sizes": NAMED, "bounds": BOUNDS}
    elif draw.sizes == "exact" and draw.resume:
        keywords["named_sizes"] = NAMED
    keywords |= {name: getattr(draw, name) for name in ("device", "precision", "recompute", "clip")}
    return gk.compile(model, optimizers, _loss, accumulate=draw.accumulation, tuning=False, **keywords)


class Script(contextlib.AbstractContextManager):
    def __init__(self, draw):
        self._draw, self._model, groups = draw, module_of(draw), {}
        for name, weight in self._model.named_parameters():
            if weight.requires_grad:
                groups.setdefault(is_muon(draw, name), []).append(weight)
        self._optimizers = [optimizer_of(draw, weights, muon) for muon, weights in groups.items()]
        make = _compiled_step if draw.source == "compile" else _BackEndStep
        self._step, self._outputs = make(draw, self._model, self._optimizers), {}
        # As in PyTorch, ranks that have one seed would draw the same masks.
        torch.manual_seed(draw.seed + job.current().rank)

    def __exit__(self, *_):
        pass

    def param_names(self):
        return list(self._model.state_dict())

    def read_param(self, name):
        return self._model.state_dict()[name].float().numpy().copy()

    def set_parameter(self, name, values):
        self._model.state_dict()[name].copy_(torch.as_tensor(values))

    def step(self, batch):
        loss, outputs = self._step(**tensors_of(batch))
        self._outputs = outputs | {"loss": loss}

    def read_output(self, name):
        return self._outputs[name].detach().float().numpy().copy()

    def run(self, given, names):
        _, self._outputs = self._step.evaluate(**tensors_of(given | {"labels": given["ids"]}))
        return map(self.read_output, names)

    def graph(self):
        """Of the trained model."""
        model = module_of(self._draw)
        model.load_state_dict(self._model.state_dict())
        return imported(self._draw, model, with_logits=True)

    def save_checkpoint(self, path, frozen):
        left_out = {name for name, x in self._model.named_parameters() if not (frozen or x.requires_grad)}
        weights = {name: x for name, x in self._model.state_dict().items() if name not in left_out}
        states = [each.state_dict() for each in self._optimizers]
        _saved[path] = copy.deepcopy((weights, states, torch.get_rng_state()))

    def load_checkpoint(self, path):
        weights, states, random = _saved.pop(path)
        self._model.load_state_dict(weights, strict=False)
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        torch.set_rng_state(random)


# By path. PyTorch's files are pickles, which no test reads.
_saved = {}
