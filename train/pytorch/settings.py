"""The arguments of `gk.compile`, checked, and checks that the model is still the one that it was given."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ...backends.devices import open_device
from ...backends.runtime import Device
from ...ir.support.checks import check_name, type_name, whole_number
from ...ir.support.errors import DeviceError, InputError
from ..build import options
from ..build.sessions import BuildOptions, TrainingOptions
from ..distributed import job
from ..distributed.placement import device_for
from ..optim.optimizer import Optimizer, check_reduction
from .python_changes import kind_of
from .sizes import StatedSizes
from .tensors import device_of, shares_memory

log = logging.getLogger("gradkiln")

_PYTORCHS_OWN = {
    "share": "steps share whatever tensors their models do",
    "params": "the optimizer's parameters train, if they require a gradient",
    "ema_decay": "keep the average with torch.optim.swa_utils.AveragedModel",
}
_KEYWORDS = [name for name in (*TrainingOptions.__annotations__, "named_sizes") if name not in _PYTORCHS_OWN]
_AUTOCAST = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def models_loss(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = model(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return result
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if loss is None:
        raise InputError(
            f"the model returned a {type(result).__name__} with no loss: pass the labels, "
            "or give gk.compile a loss= function"
        )
    return loss


class Settings:
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss: Callable[..., Any] | None,
        clip: float | None,
        accumulate: int,
        keywords: Mapping[str, Any],
    ) -> None:
        self.model, self.optimizers = _checked_model(model), _checked_optimizers(optimizer)
        if isinstance(loss, torch.nn.Module) or not (loss is None or callable(loss)):
            raise InputError(
                f"loss must be a function such as `lambda model, x, y: criterion(model(x), y)`, "
                f"but got a {type_name(loss)}"
            )
        self.loss = models_loss if loss is None else loss
        checked = Optimizer.sgd(0).with_grad_clip(clip).with_accumulation(accumulate)
        self.clip, self.accumulate = checked.grad_clip, checked.accumulation
        self.keywords = _checked_keywords(keywords)
        self.sizes = StatedSizes(self.keywords.pop("named_sizes", None), self.keywords.pop("bounds", None))
        self.precision = options.check_precision(keywords.get("precision", "fp32"))
        self.place = _place_of(self.model, self.optimized())
        self._known = {name: (x, kind_of(x)) for name, x in self.model.named_parameters()}
        if loss is None:
            self.check_reached(list(self.model.parameters()))
        self.ranks = job.for_pytorch()
        self.device = self._device(keywords.get("device"))
        self.in_place = shares_memory(self.device, self.place)
        self._warnings: set[str] = set()

    def _device(self, name: str | None) -> Device:
        if self.place.type == "cpu":
            return open_device(device_for(self.ranks, name))
        device = device_of(self.place)
        if name not in (None, "auto", "cuda") and open_device(name) is not device:
            raise DeviceError(
                f"the model is on {self.place}, but device={name!r}: move it to the CPU for that"
            )
        return device

    def optimized(self) -> list[torch.Tensor]:
        return [x for each in self.optimizers for group in each.param_groups for x in group["params"]]

    def keywords_for(self, training: bool) -> dict[str, Any]:
        return {
            name: x for name, x in self.keywords.items() if training or name in BuildOptions.__annotations__
        }

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def check_reached(self, reachable: Collection[torch.Tensor]) -> None:
        known, optimized = set(map(id, reachable)), self.optimized()
        if others := [x for x in optimized if id(x) not in known]:
            raise InputError(
                f"{len(others)} of the optimizer's {len(optimized)} parameters belong to neither the model "
                f"nor its loss, such as one of shape {list(others[0].shape)}: make it from this model's"
            )

    def check_model(self) -> None:
        present = set(map(id, self.model.parameters()))
        for name, (x, (shape, dtype, place)) in self._known.items():
            if id(x) not in present:
                raise InputError(
                    f"the parameter {name!r} was replaced or removed after gk.compile: "
                    "write into it with copy_, or make the optimizer and the step again"
                )
            if kind_of(x) != (shape, dtype, place):
                raise InputError(
                    f"the parameter {name!r} was {dtype}{list(shape)} on {place}, and was moved after "
                    f"gk.compile to {x.dtype}{list(x.shape)} on {x.device}: call gk.compile again"
                )
        _place_of(self.model, self.optimized())

    def check_autocast(self) -> None:
        """For a call under autocast."""
        wanted = _AUTOCAST.get(torch.get_autocast_dtype(self.place.type), "fp32")
        if wanted != self.precision:
            raise InputError(
                f"the step was compiled for {self.precision}, but is called under autocast: "
                f"give gk.compile precision={wanted!r}, or call it outside"
            )


def _checked_model(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"gk.compile needs a torch.nn.Module, but got a {type_name(model)}")
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        own, everyone = (torch.distributed.get_world_size(x) for x in (model.process_group, None))
        if own != everyone:
            raise InputError(
                f"DistributedDataParallel has a group of {own} of the {everyone} ranks, but a step trains "
                'with them all: use torch.compile(model, backend="gradkiln")'
            )
        model = getattr(model.module, "_orig_mod", model.module)
    for name, x in model.named_parameters():
        if torch.nn.parameter.is_lazy(x):
            raise InputError(f"the parameter {name!r} has no shape yet: call the model once first")
    return model


def _checked_optimizers(given: Any) -> list[torch.optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for each in optimizers or [given]:
        if not isinstance(each, torch.optim.Optimizer):
            raise InputError(f"gk.compile needs a torch.optim.Optimizer, but got a {type_name(each)}")
        if isinstance(each, torch.optim.SparseAdam):
            raise InputError("SparseAdam needs sparse gradients, but a step's are dense: use Adam")
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(f"{type(each).__name__} computes the loss again itself, which a step cannot do")
    return optimizers


def _checked_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in keywords:
        if name in _PYTORCHS_OWN:
            raise InputError(f"gk.compile takes no {name}=: {_PYTORCHS_OWN[name]}")
        check_name(name, _KEYWORDS, "keyword")
    whole_number(keywords.get("seed", 0), "seed")
    check_reduction(keywords.get("reduction"))
    return dict(keywords)


def _place_of(model: torch.nn.Module, optimized: list[torch.Tensor]) -> torch.device:
    places: dict[torch.device, str] = {}
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        places.setdefault(x.device, repr(name))
    for x in optimized:
        places.setdefault(x.device, "a parameter of the optimizer")
    if len(places) > 1:
        where = ", ".join(f"{name} is on {place}" for place, name in places.items())
        raise InputError(f"a step runs on one device, but the model is split: {where}")
    return next(iter(places))
