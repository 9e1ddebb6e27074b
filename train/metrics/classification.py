"""The metrics that compare scores with classes."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...ir.support.checks import whole_number
from ...ir.support.errors import InputError
from .metric import Batches, BuiltIn, Context, ratio


class _Rows(NamedTuple):
    """`scores` is [rows, classes]. `labels` is each row's class and `counted` whether it is not ignored.

    Those two are [rows, 1]. `dense` is the target, if that has a number for each class.
    """

    scores: Any
    labels: Any
    counted: Any
    dense: Any


@dataclass(frozen=True)
class Classification(BuiltIn):
    """Compares `output`, scores with the classes on the last axis, with the input `target`.

    The target holds integer classes, or a number for each class, of which the largest counts. An output with
    one score for each target is the logit of class 1 against class 0.
    """

    output: int | str = 1
    target: str = "labels"
    ignore_index: int | None = -100

    def __post_init__(self) -> None:
        if self.ignore_index is not None:
            whole_number(self.ignore_index, "ignore_index", -(2**31))

    def _rows(self, context: Context) -> _Rows:
        b, scores, target = context.b, context.output(self.output), context.input(self.target)
        size, last = scores.type.size, scores.shape[-1] if scores.shape else 1
        same = target.type.size == size
        binary = same and (last == 1 or len(scores.shape) == 1)
        by_class = target.dtype == "int32" and target.type.size * last == size
        if scores.dtype != "float32" or not (binary or by_class or (same and target.shape[-1] == last)):
            raise InputError(
                f"the metric {self.name!r} needs float32 scores with the classes on the last axis, "
                f"and classes to match, but output {self.output!r} is {scores.type} "
                f"and input {self.target!r} is {target.type}"
            )
        rows, dense = size if binary else size // last, None
        labels = b.reshape(target, (rows, target.type.size // rows))
        scores = b.reshape(scores, (rows, size // rows))
        ignorable = self.ignore_index is not None and target.dtype != "bool" and labels.shape[1] == 1
        counted = b.full(1, (rows, 1), "bool")
        if ignorable:
            counted = b.emit("not", b.emit("equal", labels, self.ignore_index))
        if elements := context.elements(self.output):
            row = b.emit("iota", shape=(rows, 1))
            counted = b.emit("and", counted, b.emit("less", row, b.emit("quotient", elements, size // rows)))
        if binary:
            scores = b.emit("concat", b.full(0.0, (rows, 1)), scores, axis=1)
            chance = b.emit("cast", labels, dtype="float32")
            dense = b.emit("concat", 1 - chance, chance, axis=1)
            labels = _count(b, b.emit("greater", chance, 0.5))
        elif not by_class:
            dense = b.emit("cast", labels, dtype="float32")
            labels = _first_largest(b, dense)
        return _Rows(scores, labels, counted, dense)


def _count(b: Any, condition: Any) -> Any:
    return b.emit("cast", condition, dtype="int32")


def _classes(b: Any, scores: Any) -> Any:
    return b.emit("iota", shape=(1, scores.shape[1]))


def _first_largest(b: Any, scores: Any) -> Any:
    """In a row with a NaN it is the number of classes, which is no class."""
    largest = b.emit("equal", scores, b.emit("max", scores, axes=(1,)))
    none = b.full(scores.shape[1], dtype="int32")
    return b.emit("min", b.emit("where", largest, _classes(b, scores), none), axes=(1,))


def _at_label(b: Any, x: Any, labels: Any) -> Any:
    return b.emit("sum", b.emit("where", b.emit("equal", _classes(b, x), labels), x, 0.0), axes=(1,))


@dataclass(frozen=True)
class AccuracyMetric(Classification):
    """The share of rows whose highest score is their class's. Of equal scores, the first wins."""

    name = "accuracy"

    def _terms(self, context: Context) -> list[Any]:
        b, (scores, labels, counted, _) = context.b, self._rows(context)
        right = b.emit("and", counted, b.emit("equal", _first_largest(b, scores), labels))
        return [_count(b, right), _count(b, counted)]


@dataclass(frozen=True, init=False)
class TopKAccuracyMetric(Classification):
    """The share of rows whose class is among the `k` highest scores."""

    k: int = 5

    def __init__(
        self, k: int = 5, output: int | str = 1, target: str = "labels", ignore_index: int | None = -100
    ) -> None:
        Classification.__init__(self, output, target, ignore_index)
        object.__setattr__(self, "k", whole_number(k, "k", 1))

    @property
    def name(self) -> str:
        return f"top_{self.k}_accuracy"

    def _terms(self, context: Context) -> list[Any]:
        b, (scores, labels, counted, _) = context.b, self._rows(context)
        own, classes = _at_label(b, scores, labels), _classes(b, scores)
        tied = b.emit("and", b.emit("equal", scores, own), b.emit("not", b.emit("less", classes, labels)))
        # Counted from below, so that a NaN is never beaten.
        beaten = b.emit("sum", _count(b, b.emit("or", b.emit("less", scores, own), tied)), axes=(1,))
        right = b.emit("and", counted, b.emit("greater", beaten, max(scores.shape[1] - self.k, 0)))
        return [_count(b, right), _count(b, counted)]


@dataclass(frozen=True)
class PerplexityMetric(Classification):
    """exp of the mean cross-entropy of the logits, over all the tokens that are not ignored."""

    mode = "min"
    name = "perplexity"

    def _terms(self, context: Context) -> list[Any]:
        b, (scores, labels, counted, dense) = context.b, self._rows(context)
        shifted = scores - b.emit("max", scores, axes=(1,))
        normaliser = b.emit("log", b.emit("sum", b.emit("exp", shifted), axes=(1,)))
        if dense is None:
            surprise = normaliser - _at_label(b, shifted, labels)
        else:
            parts = b.emit("where", b.emit("equal", dense, 0.0), 0.0, dense * (normaliser - shifted))
            surprise = b.emit("sum", parts, axes=(1,))
        return [b.emit("where", counted, surprise, 0.0), _count(b, counted)]

    def value(self, totals: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(ratio(totals[0], totals[1])))


@dataclass(frozen=True)
class _PerClass(Classification):
    """`average` is "macro" (over the classes that occur or are predicted), "micro", or one class's number.

    By default it is class 1 where there are two classes, and "macro" otherwise. A ratio of nothing is 0.
    """

    average: str | int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_class = isinstance(self.average, numbers.Integral) and not isinstance(self.average, bool)
        if not (int(self.average or 0) >= 0 if is_class else self.average in (None, "macro", "micro")):
            raise InputError(f'average must be "macro", "micro" or a class, but got {self.average!r}')

    def _terms(self, context: Context) -> list[Any]:
        b, (scores, labels, counted, _) = context.b, self._rows(context)
        if not isinstance(self.average, str | None) and self.average >= scores.shape[1]:
            raise InputError(f"average={self.average} is none of the {scores.shape[1]} classes")
        predicted, actual = (
            b.emit("and", counted, b.emit("equal", _classes(b, scores), each))
            for each in (_first_largest(b, scores), labels)
        )
        cases = b.emit("and", predicted, actual), predicted, actual
        return [b.emit("sum", _count(b, each), axes=(0,)) for each in cases]

    def _statistics(self, batches: Batches) -> np.ndarray:
        return np.concatenate([each.reshape(-1) for each in batches.sums]).astype("float64")

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def value(self, totals: np.ndarray) -> float:
        counts = totals.reshape(3, -1)
        if not counts.any():
            return math.nan
        average = 1 if self.average is None and counts.shape[1] == 2 else self.average
        if average == "micro":
            counts = counts.sum(1, keepdims=True)
        elif average is None or average == "macro":
            counts = counts[:, counts.any(0)]
        else:
            counts = counts[:, int(average), None]
        divisor = self._divisor(counts[1], counts[2])
        return float(np.mean(counts[0] / np.where(divisor > 0, divisor, 1)))


@dataclass(frozen=True)
class PrecisionMetric(_PerClass):
    """The share of a class's predictions that are right."""

    name = "precision"

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


@dataclass(frozen=True)
class RecallMetric(_PerClass):
    """The share of a class's rows that are found."""

    name = "recall"

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


@dataclass(frozen=True)
class F1Metric(_PerClass):
    """The harmonic mean of a class's precision and recall."""

    name = "f1"

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (predicted + actual) / 2
