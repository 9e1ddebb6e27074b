"""PyTorch's connectionist temporal classification, as a scan whose shapes do not depend on the lengths."""

import math
from typing import Any

import torch

from ..common.refusals import refuse_unless
from .scans import traced

# The logarithm of no chance at all. An infinity would make the gradients NaN.
_NEVER = -1e30
_REDUCTIONS = ("none", "mean", "sum")


def _log_sum(*terms: Any) -> Any:
    largest = terms[0]
    for each in terms[1:]:
        largest = torch.maximum(largest, each)
    largest = largest.detach()
    total: Any = sum((each - largest).exp() for each in terms)
    return total.log() + largest


def _after(first: Any, x: Any) -> Any:
    """Each row moved on by one place."""
    return torch.cat([first, x], 1)[:, : x.shape[1]]


def _lengths(given: Any, place: Any) -> Any:
    """A number in a list has become a tensor if it changes from call to call."""
    if isinstance(given, list | tuple) and any(isinstance(n, torch.Tensor) for n in given):
        given = torch.stack([torch.as_tensor(n, dtype=torch.float32, device=place) for n in given])
    return torch.as_tensor(given, device=place).long().reshape(-1)


def _rows_of(targets: Any, lengths: Any, frames: int) -> Any:
    """A row of labels for each sample, padded with zeros. Only `frames` labels could ever be emitted."""
    torch._assert_async((lengths >= 0).all(), "the target_lengths of ctc_loss cannot be negative")
    needed = lengths if targets.ndim == 2 else lengths.sum()
    torch._assert_async((needed <= targets.shape[-1]).all(), "target_lengths exceed the targets of ctc_loss")
    if not targets.shape[-1]:
        return lengths.new_zeros(lengths.shape[0], 1)
    places = torch.arange(targets.shape[1] if targets.ndim == 2 else frames, device=lengths.device)
    is_label = places < lengths[:, None]
    if targets.ndim == 1:
        targets = targets[torch.where(is_label, (lengths.cumsum(0) - lengths)[:, None] + places, 0)]
    return torch.where(is_label, targets, 0)


def _log_likelihoods(log_probs: Any, labels: Any, is_heard: Any, lengths: Any, blank: int) -> Any:
    """A path is at the blank that opens it, at a label, or at the blank that follows one."""
    frames, rows = log_probs.shape[:2]
    never = log_probs.new_full((rows, 1), _NEVER)
    places = torch.arange(labels.shape[1], device=labels.device)
    may_skip = labels != _after(labels[:, :1], labels)

    def advance(opening: Any, at: Any, past: Any, label: Any, gap: Any, goes_on: Any) -> list[Any]:
        skipped = torch.where(may_skip, _after(never, at), _NEVER)
        new = opening + gap, _log_sum(at, _after(opening, past), skipped) + label, _log_sum(past, at) + gap
        return [torch.where(goes_on, *pair) for pair in zip(new, (opening, at, past), strict=True)]

    emitted = log_probs.gather(2, labels.expand(frames, *labels.shape)), log_probs[:, :, blank, None]
    unreached = log_probs.new_full(labels.shape, _NEVER)
    opening, at, past = traced(
        [],
        advance,
        [torch.zeros_like(never), unreached, unreached],
        [*(x.clamp(min=_NEVER) for x in emitted), is_heard],
    )
    ends = torch.where(places == lengths[:, None] - 1, _log_sum(at, past), _NEVER).amax(1)
    return torch.where(lengths == 0, opening[:, 0], ends)


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Any:
    reduction = _REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    refuse_unless(reduction in _REDUCTIONS, f"ctc_loss has no reduction {reduction!r}")
    refuse_unless(
        log_probs.ndim in (2, 3) and targets.ndim in (1, 2) and 0 <= blank < log_probs.shape[-1],
        "ctc_loss needs log_probs of [time, batch, classes], targets of one or two axes, "
        "and a blank among the classes",
    )
    x, place = log_probs if log_probs.ndim == 3 else log_probs[:, None], log_probs.device
    heard, lengths = (_lengths(each, place) for each in (input_lengths, target_lengths))
    refuse_unless(
        all(each.shape[0] == x.shape[1] for each in (heard, lengths, *[targets][: targets.ndim - 1])),
        "ctc_loss needs an input length, a target length and a target for each sample",
    )
    fits = (heard >= 0) & (heard <= x.shape[0])
    torch._assert_async(fits.all(), "the input_lengths of ctc_loss must be within the frames of log_probs")
    is_heard = (torch.arange(x.shape[0], device=place)[:, None] < heard)[..., None]
    x = torch.where(is_heard, x, _NEVER)
    labels = _rows_of(targets.to(place).long(), lengths, x.shape[0])
    losses = -_log_likelihoods(x, labels, is_heard, lengths, blank)
    # PyTorch's gradient has this further term, which a log-softmax before it takes out again.
    chances = x.exp().sum((0, 2))
    losses = losses + (chances - chances.detach())
    losses = torch.where(losses > -_NEVER / 2, 0.0 if zero_infinity else math.inf, losses)
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses[0]
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()
