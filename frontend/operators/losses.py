"""Losses. `reduction` is "mean", "sum", or "none" for the loss of each row or element."""

import math
from typing import TYPE_CHECKING

from ...ir.types import show
from ..arguments import as_int, as_real, need
from ..recorder import Recorder, operator
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


class Losses(Recorder):
    def _reduced(self: "Graph", losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
        need(reduction in ("mean", "sum", "none"), 'reduction to be "mean", "sum" or "none"', reduction)
        if reduction != "mean":
            return self.sum(losses) if reduction == "sum" else losses
        return self.mean(losses) if count is None else self.sum(losses) / count

    def _paired(self, prediction: Operand, target: Operand) -> tuple[Tensor, Tensor]:
        a, b = self._tensor(prediction, "float32"), self._tensor(target, "float32")
        need(a._type == b._type and a.dtype == "float32", "float32 of equal shapes", a, b)
        return a, b

    @operator
    def cross_entropy_loss(
        self: "Graph",
        logits: Operand,
        labels: Operand,
        *,
        ignore_index: int | None = -100,
        weight: Operand = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        """Softmax cross-entropy with the classes on the last axis.

        `labels` is float32 of the logits' shape, or integer classes without the last axis. Rows whose class
        is `ignore_index` count for nothing. `weight` has one entry per class; with integer classes the mean
        is over the rows' weights. A logit of -inf rules its class out.
        """
        logits, labels = self._float(logits), self._tensor(labels, "int32")
        if labels in self._untyped and labels.shape == logits.shape:
            labels = self._float(labels)
        expected = logits.shape if labels.dtype == "float32" else logits.shape[:-1]
        fits = logits.shape != () and labels.dtype != "bool" and labels.shape == expected
        need(fits, "float32 labels of the logits' shape, or integers without its last axis", logits, labels)
        smoothing = as_real(label_smoothing, "label_smoothing", 0, 1)
        ignore = None if ignore_index is None else as_int(ignore_index, "ignore_index")
        if weight is not None:
            weight = self._float(weight)
            need(weight.shape == logits.shape[-1:], f"weights of shape {show(logits.shape[-1:])}", weight)
        if labels.dtype == "float32":
            return self._reduced(self._dense_entropy(logits, labels, weight, smoothing), reduction)
        labels = self._ids(labels, "class", 0, logits.shape[-1], ignore)
        losses, count = self._class_entropy(logits, labels[..., None], weight, smoothing, ignore)
        return self._reduced(losses[..., 0], reduction, count)

    def _dense_entropy(
        self: "Graph", logits: Tensor, labels: Tensor, weight: Operand, smoothing: float
    ) -> Tensor:
        if smoothing:
            labels = labels * (1 - smoothing) + self.div(smoothing, logits.shape[-1])
        if weight is not None:
            labels = labels * weight
        # A class that is ruled out and not asked for adds nothing, where the plain product is NaN.
        absent = self._emit("and", self.equal(logits, -math.inf), self.equal(labels, 0.0))
        return -self.sum(labels * self.where(absent, 0.0, self.log_softmax(logits)), -1)

    def _class_entropy(
        self: "Graph", logits: Tensor, labels: Tensor, weight: Operand, smoothing: float, ignore: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's loss, and what the mean divides by if that is not the number of rows."""
        classes, shifted = logits.shape[-1], self._shifted(logits, -1)
        normaliser = self.log(self.sum(self.exp(shifted), -1, True))
        # Selecting by comparison keeps both directions in one sweep of the row, with no scatter.
        chosen = self.where(self.equal(self._iota(classes), labels), shifted, 0.0)
        losses = normaliser - self.sum(chosen, -1, True)
        shares = None if weight is None else self._emit("take", weight, labels, axis=0)
        if shares is not None:
            losses = losses * shares
        if smoothing:
            spread = normaliser - shifted if weight is None else (normaliser - shifted) * weight
            losses = losses * (1 - smoothing) + self.mean(spread, -1, True) * smoothing
        if ignore is not None:
            ignored = self.equal(labels, ignore)
            losses = self.where(ignored, 0.0, losses)
            shares = self.where(ignored, 0.0, 1.0 if shares is None else shares)
        return losses, None if shares is None else self.sum(shares)

    @operator
    def bce_loss(
        self: "Graph", probabilities: Operand, target: Operand, *, reduction: str = "mean"
    ) -> Tensor:
        """Binary cross-entropy. Logarithms stop at -100, so it and its gradient are finite at 0 and 1."""
        return self._reduced(self._emit("bce", *self._paired(probabilities, target)), reduction)

    @operator
    def bce_with_logits_loss(
        self: "Graph", logits: Operand, target: Operand, *, reduction: str = "mean"
    ) -> Tensor:
        """Binary cross-entropy of `sigmoid(logits)`, accurate for logits of any size."""
        logits, target = self._paired(logits, target)
        losses = target * self.softplus(-logits) + (1.0 - target) * self.softplus(logits)
        return self._reduced(losses, reduction)

    @operator
    def mse_loss(self: "Graph", prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
        """The squared difference."""
        difference = self.sub(*self._paired(prediction, target))
        return self._reduced(difference * difference, reduction)

    @operator
    def l1_loss(self: "Graph", prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
        """The absolute difference."""
        return self._reduced(self.abs(self.sub(*self._paired(prediction, target))), reduction)
