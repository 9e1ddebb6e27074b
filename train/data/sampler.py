"""Which samples make up each batch of each epoch, on each rank."""

import copy
from collections.abc import Iterator

import numpy as np

from ...ir.support.checks import whole_number
from ...ir.support.errors import DataError
from ...ir.types import ceil_div
from ..distributed import job


class Sampler:
    def __init__(self, count: int, batch_size: int, shuffle: bool, seed: int, drop_last: bool | None) -> None:
        self.count = self.stored = count
        # Which of the stored samples are visited, if not all.
        self.rows: np.ndarray | None = None
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.shuffle = bool(shuffle)
        self.seed = whole_number(seed, "seed")
        self.drop_last = drop_last
        self.drops = bool(drop_last)
        self.rank, self.ranks = job.current().rank, job.current().size
        if count == 0:
            raise DataError("the data set is empty")
        if count < self.batch_size and (drop_last is None or drop_last):
            raise DataError(
                f"the data set has {count} samples, fewer than one batch of {batch_size}; "
                "lower batch_size, or pass drop_last=False if the graph's batch size is named"
            )

    @property
    def span(self) -> int:
        """The samples that all the ranks see in one step."""
        return self.batch_size * self.ranks

    def steps_after(self, done: int) -> int:
        """Of an epoch that has visited `done` samples."""
        left = self.count - done
        return left // self.span if self.drops else ceil_div(left, self.span)

    def is_idle(self, done: int) -> bool:
        """Whether the step after `done` samples has no batch for this rank."""
        return done + self.rank * self.batch_size >= self.count

    def fit_graph(self, fixed_batch: bool) -> None:
        short = self.count % self.batch_size
        if self.drop_last is None:
            self.drops = fixed_batch
        elif fixed_batch and short and not self.drop_last:
            raise DataError(
                f"drop_last=False leaves a last batch of {short}, but the graph's batch size is fixed at "
                f'{self.batch_size}; name the size, as in ["batch", 784]'
            )
        if not self.steps_after(0):
            raise DataError(
                f"{self.count} samples are left to train on, fewer than one batch of {self.batch_size}"
                + f" for each of {self.ranks} ranks" * (self.ranks > 1)
            )

    def order(self, epoch: int, done: int = 0) -> np.ndarray:
        """The samples that this rank visits, once all together have visited `done`. A filler comes last."""
        order = np.arange(self.count) if self.rows is None else self.rows.copy()
        if self.shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        steps, batch = self.steps_after(done), self.batch_size
        left = order[done:][: steps * self.span]
        if self.ranks == 1 or not steps:
            return left
        own = left[np.arange(len(left)) // batch % self.ranks == self.rank]
        return np.append(own, order[:batch]) if self.is_idle(done + (steps - 1) * self.span) else own

    def batch_rows(self, epoch: int, done: int = 0) -> Iterator[np.ndarray]:
        order = self.order(epoch, done)
        return (order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size))

    def split(self, share: float) -> tuple["Sampler", "Sampler"]:
        """For training and for validation. The seed alone decides who gets what."""
        held_out = max(1, round(self.count * share))
        if held_out >= self.count:
            raise DataError(
                f"a validation split of {share:g} leaves none of {self.count} samples to train on"
            )
        rows = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[1])).permutation(self.count)
        train, valid = copy.copy(self), copy.copy(self)
        train.rows, train.count = np.sort(rows[held_out:]), self.count - held_out
        valid.rows, valid.count = rows[:held_out], held_out
        valid.shuffle, valid.drop_last = False, None
        return train, valid

    def describe_shuffling(self) -> str:
        return f"seed {self.seed}" if self.shuffle else "off"
