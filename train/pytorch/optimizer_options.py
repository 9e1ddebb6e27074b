"""What the options of one of `torch.optim`'s groups mean, and what its state is called."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...ir.support.errors import InputError
from ..optim.optimizer import Optimizer
from ..optim.rules import FIRST, PEAK, SECOND, VELOCITY

Options = Mapping[str, Any]

# They choose how PyTorch computes, and leave the result as it is.
_OF_NO_EFFECT = "foreach", "fused", "capturable"


class Meaning(NamedTuple):
    """options  those that `read` takes in
    state    PyTorch's name for each role
    counts   whether the state has a `step`
    """

    read: Callable[[Options], Optimizer]
    options: tuple[str, ...]
    state: Mapping[str, str]
    counts: bool = True

    @property
    def watched(self) -> tuple[str, ...]:
        """With the rate first."""
        return "lr", "weight_decay", "differentiable", *self.options

    def knows(self, option: str) -> bool:
        return option in (*self.watched, *_OF_NO_EFFECT)


def _sgd(group: Options) -> Optimizer:
    momentum = group["momentum"]
    return Optimizer(
        "sgd",
        group["lr"],
        momentum,
        bool(momentum and group["nesterov"]),
        group["weight_decay"],
        dampening=group["dampening"] if momentum else 0.0,
        maximize=group["maximize"],
    )


def _adam(group: Options) -> Optimizer:
    """AdamW is of the same kind, so that a change between the two keeps the state, as it does in PyTorch."""
    return Optimizer(
        "adam",
        group["lr"],
        weight_decay=group["weight_decay"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        epsilon=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        decoupled=group["decoupled_weight_decay"],
    )


def _rmsprop(group: Options) -> Optimizer:
    return Optimizer(
        "rmsprop",
        group["lr"],
        group["momentum"],
        weight_decay=group["weight_decay"],
        beta2=group["alpha"],
        epsilon=group["eps"],
        centered=group["centered"],
        maximize=group["maximize"],
    )


def _adagrad(group: Options) -> Optimizer:
    return Optimizer(
        "adagrad",
        group["lr"],
        weight_decay=group["weight_decay"],
        epsilon=group["eps"],
        lr_decay=group["lr_decay"],
        maximize=group["maximize"],
    )


def _muon(group: Options) -> Optimizer:
    return Optimizer.muon(
        group["lr"],
        group["momentum"],
        group["nesterov"],
        group["weight_decay"],
        group["ns_steps"],
        group["ns_coefficients"],
        group["eps"],
        group["adjust_lr_fn"] or "original",
    )


_ADAM = Meaning(
    _adam,
    ("betas", "eps", "amsgrad", "maximize", "decoupled_weight_decay"),
    {FIRST: "exp_avg", SECOND: "exp_avg_sq", PEAK: "max_exp_avg_sq"},
)

MEANINGS: dict[type, Meaning] = {
    torch.optim.SGD: Meaning(
        _sgd, ("momentum", "dampening", "nesterov", "maximize"), {VELOCITY: "momentum_buffer"}, counts=False
    ),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: Meaning(
        _rmsprop,
        ("momentum", "alpha", "eps", "centered", "maximize"),
        {FIRST: "grad_avg", SECOND: "square_avg", VELOCITY: "momentum_buffer"},
    ),
    torch.optim.Adagrad: Meaning(
        _adagrad, ("lr_decay", "eps", "initial_accumulator_value", "maximize"), {SECOND: "sum"}
    ),
    torch.optim.Muon: Meaning(
        _muon,
        ("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "adjust_lr_fn"),
        {FIRST: "momentum_buffer"},
        counts=False,
    ),
}

_PLAIN = frozenset({float, bool, int, str, type(None)})


def values_of(group: Options, meaning: Meaning) -> list[Any]:
    """Of the watched options, as they are now: a scheduler changes a tensor, or a list, in place."""
    return [x if type(x) in _PLAIN else _plain(x) for x in map(group.get, meaning.watched)]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple([x if type(x) in _PLAIN else _plain(x) for x in value])
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def read_group(values: list[Any], meaning: Meaning) -> Optimizer:
    """`values` come from `values_of`."""
    group = dict(zip(meaning.watched, values, strict=True))
    if group["differentiable"]:
        raise InputError("it is differentiable")
    return meaning.read(group)
