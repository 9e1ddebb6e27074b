"""Functions that PyTorch cannot trace, as when their code looks at values, written so that it can."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..common.refusals import refuse_unless
from .aten.grouped import FALLBACK
from .ctc import ctc_loss
from .foreach import FOREACH
from .marks import ops
from .recurrent import RECURRENT_LAYERS


def _cov(input: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    refuse_unless(input.ndim <= 2 and input.dtype is not torch.bool, "torch.cov needs a matrix of numbers")
    x = torch.atleast_2d(input)
    weights = x.new_ones(x.shape[1])
    for given in (each for each in (fweights, aweights) if each is not None):
        refuse_unless(given.numel() == x.shape[1], "torch.cov needs one weight for each observation")
        torch._assert_async((given >= 0).all(), "the weights of torch.cov cannot be negative")
        weights = weights * given.reshape(-1)
    total = weights.sum()
    if fweights is not None or aweights is not None:
        torch._assert_async(total != 0, "the weights of torch.cov sum to zero")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / torch.relu(total - lost)).squeeze()


def _corrcoef(input: Any) -> Any:
    covariances = _cov(input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations[:, None] / deviations).clamp(-1, 1)


def _combinations(input: Any, r: int = 2, with_replacement: bool = False) -> Any:
    refuse_unless(input.ndim == 1 and r >= 0, "torch.combinations needs a vector, and a count from 0")
    if not r:
        return input.new_empty(0)
    choices = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    ids = torch.tensor(list(choices(range(len(input)), r)), dtype=torch.int64, device=input.device)
    return input[ids.reshape(-1, r)]


def _take(input: Any, index: Any) -> Any:
    return input.reshape(-1)[index.reshape(-1)].reshape(index.shape)


def _grouped_mm(input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    return ops.grouped_mm(input, mat2, offs, bias, out_dtype)


def _grouped_mm_fallback(input: Any, weight: Any, offs: Any) -> Any:
    return _grouped_mm(input, weight, offs)


STAND_INS: dict[Any, Callable[..., Any]] = {
    **FOREACH,
    **RECURRENT_LAYERS,
    torch.combinations: _combinations,
    torch.corrcoef: _corrcoef,
    torch.Tensor.corrcoef: _corrcoef,
    torch.cov: _cov,
    torch.Tensor.cov: _cov,
    torch.ctc_loss: ctc_loss,
    torch.nn.functional.ctc_loss: ctc_loss,
    torch._grouped_mm: _grouped_mm,
    torch.take: _take,
    torch.Tensor.take: _take,
}


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    is_operator = isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    if is_operator and str(function).removesuffix(".default") == FALLBACK:
        return _grouped_mm_fallback
    return STAND_INS.get(function)
