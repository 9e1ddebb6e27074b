"""What a seed decides: the features, the sizes and the batches."""

import itertools
import os

import numpy as np

MOST_BATCH, MOST_SEQ, UPDATES = 3, 21, 2
IGNORED = -100
EMULATED = os.environ.get("GRADKILN_TEST_EMULATE")

# The first value of each is the plain one. One that is repeated is drawn more often.
FEATURES = {
    "precision": ("fp32", "fp32", "bf16", "bf16", "fp16", "tf32"),
    "sizes": ("fixed", "exact", "bounds", "bounds"),
    "accumulation": (1, 2),
    "recompute": (None, 1),
    "optimizer": ("sgd", "momentum", "adamw", "rmsprop", "adagrad", "lion", "muon", "lamb"),
    "clip": (None, 0.1),
    "loop": (None, "lstm", "gru", "scan", "recurrence"),
    "experts": (False, False, True),
    "attention": (False, False, True),
    "storage": (None, "bf16", "fp16", "int8", "nf4"),
    "lora": (False, True),
    "ranks": (*["one"] * 10, "two", "sharded"),
    "resume": (None, "whole", "unfrozen"),
    "export": (None, None, "module", "module", "library"),
    # The passes that wait for large tensors act on small ones too.
    "large": (False, True),
}


class Draw:
    """`chosen` overrides what the seed gives a feature, and leaves the others as they were."""

    def __init__(self, seed, device, **chosen):
        self.seed, self._random = seed, np.random.default_rng(seed)
        drawn = {name: self.pick(*values) for name, values in FEATURES.items()}
        if EMULATED and device == "cuda":
            # Ranks pass plans to each other, and the emulator's kernels serve one process.
            drawn["ranks"] = "one"
        self.features = {"device": device} | drawn | chosen
        vars(self).update(self.features)
        self.width, self.rank = self.pick(24, 40, 64), self.pick(1, 3, 8)
        self.vocabulary = 4 * self.width + 5 if self.large else 37
        shapes = [(self.pick(1, 2, MOST_BATCH), self.pick(2, 5, 16, 19, MOST_SEQ)) for _ in range(9)]
        # Experts get a plan for each shape, whatever the bounds.
        distinct = 1 if self.sizes == "fixed" else 2 if self.sizes == "exact" or self.experts else len(shapes)
        self._shapes = shapes[:distinct]
        self.last_shape = shapes[0] if self.sizes == "fixed" else self.pick((1, 1), *shapes[-2:])
        self.steps, self.rank_count = UPDATES * self.accumulation, 1 if self.ranks == "one" else 2
        self.saved_after = self.pick(*range(1, self.steps))

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in self.features.items())

    def pick(self, *values):
        return values[self._random.integers(len(values))]

    def some(self, names, purpose):
        """At least one of them, and the same at each call."""
        random = np.random.default_rng([self.seed, *purpose.encode()])
        return sorted(random.permutation(names)[: random.integers(len(names)) + 1].tolist())

    def batch(self, step, rank):
        """The step after the last gives the batch that the trained model runs on."""
        random, turn = np.random.default_rng([self.seed, step, rank]), step * self.rank_count + rank
        shape = self._shapes[turn % len(self._shapes)] if step < self.steps else self.last_shape
        ids, labels = random.integers(self.vocabulary, size=(2, *shape), dtype="int32")
        labels[:, 1:][random.random(shape)[:, 1:] < 0.2] = IGNORED
        return {"ids": ids, "labels": labels}


def pairs_of(features):
    return set(itertools.combinations(features.items(), 2))


def all_pairs(devices):
    values = itertools.combinations(({"device": devices} | FEATURES).items(), 2)
    return {((a, x), (b, y)) for (a, xs), (b, ys) in values for x in xs for y in ys}
