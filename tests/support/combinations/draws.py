"""What a seed decides: the features, the sizes and the batches."""

import copy
import itertools
import os

import numpy as np

MOST_BATCH, MOST_SEQ, UPDATES = 3, 21, 2
BOUNDS = {"batch": MOST_BATCH + 1, "seq": MOST_SEQ + 3}
IGNORED, RATE, DROPOUT = -100, 0.02, 0.25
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
    "source": ("graph", "graph", "from_torch", "compile", "back_end"),
    # A mask that an output shows is given to PyTorch. Hidden ones are in attention, scans and adapters too.
    "dropout": (None, None, "shown", "hidden"),
    "batch_norm": (False, False, True),
}
# What a source has no way to ask for. Another value is drawn in its place.
_NOT_IN_PYTORCH = {"loop": ["recurrence"], "storage": ["int8", "nf4"], "ranks": ["sharded"]}
LACKS = {
    "graph": {},
    "from_torch": {"loop": ["recurrence"]},
    "compile": _NOT_IN_PYTORCH,
    # The tensors stay on the CPU, where PyTorch has no tf32, and where only an emulated card can read them.
    "back_end": _NOT_IN_PYTORCH
    | {"ranks": ["two", "sharded"], "device": ["vulkan", *["cuda"] * (not EMULATED)], "precision": ["tf32"]},
}


class Draw:
    """`chosen` overrides what the seed gives a feature, and leaves the others as they were."""

    def __init__(self, seed, device, **chosen):
        self.seed, random = seed, np.random.default_rng(seed)

        def pick(*values):
            return values[random.integers(len(values))]

        drawn = {name: pick(*values) for name, values in FEATURES.items()}
        drawn = {"device": device} | drawn
        for name, lacking in LACKS[chosen.get("source", drawn["source"])].items():
            other = pick(*(x for x in FEATURES.get(name, ["cpu"]) if x not in lacking))
            drawn[name] = other if drawn[name] in lacking else drawn[name]
        if EMULATED and device == "cuda":
            # Ranks pass plans to each other, and the emulator's kernels serve one process.
            drawn["ranks"] = "one"
        self.features = drawn | chosen
        vars(self).update(self.features)
        self.is_script, self.rate, self.infers = self.source in ("compile", "back_end"), RATE, True
        self.hidden_dropout = DROPOUT * (self.dropout == "hidden")
        # Logits that are an output are never cut in pieces.
        shown = {"logits": not self.large, "routed": self.experts, "dropped": self.dropout == "shown"}
        self.outputs = ["loss", *(name for name in shown if shown[name])]
        self.width, self.rank = pick(24, 40, 64), pick(1, 3, 8)
        self.vocabulary = 4 * self.width + 5 if self.large else 37
        shapes = [(pick(1, 2, MOST_BATCH), pick(2, 5, 16, 19, MOST_SEQ)) for _ in range(9)]
        # Experts get a plan for each shape, whatever the bounds.
        distinct = 1 if self.sizes == "fixed" else 2 if self.sizes == "exact" or self.experts else len(shapes)
        self._shapes = shapes[:distinct]
        self.last_shape = shapes[0] if self.sizes == "fixed" else pick((1, 1), *shapes[-2:])
        # A script's first two sizes may get exact plans.
        self.steps = 4 if self.is_script and self.sizes == "bounds" else UPDATES * self.accumulation
        self.rank_count = 1 if self.ranks == "one" else 2
        # No `state_dict` holds gradients that are half accumulated.
        stride = self.accumulation if self.is_script else 1
        self.saved_after = pick(*range(stride, self.steps, stride))

    def __str__(self):
        return " ".join(
            f"{name}={x}" for name, x in self.features.items() if x != FEATURES.get(name, [None])[0]
        )

    def revealing_gradients(self):
        """The same model and masks, not recomputed. Its one update is a large multiple of the gradient."""
        plain = copy.copy(self)
        changes = {"recompute": None, "optimizer": "sgd", "clip": None, "resume": None}
        vars(plain).update(changes, features=self.features | changes, rate=1024.0, steps=self.accumulation)
        plain.saved_after, plain.infers = plain.steps, False
        return plain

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
    pairs = {((a, x), (b, y)) for (a, xs), (b, ys) in values for x in xs for y in ys}
    return {((a, x), (b, y)) for (a, x), (b, y) in pairs if b != "source" or x not in LACKS[y].get(a, ())}
