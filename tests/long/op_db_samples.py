"""The samples of `op_db` in the installed PyTorch, each with what PyTorch makes of it."""

import contextlib
import copy
import functools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

FAMILIES = ("linalg", "fft", "special", "sparse", "masked", "signal")
RANDOM = """
    bernoulli cauchy exponential geometric log_normal multinomial normal uniform rand_like randn randn_like
    randint randint_like svd_lowrank pca_lowrank alpha_dropout feature_alpha_dropout dropout dropout2d
    dropout3d fractional_max_pool2d fractional_max_pool3d rrelu
""".split()  # noqa: SIM905
UNINITIALISED = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided
""".split()  # noqa: SIM905
# PyTorch's gradient of these is not their derivative, as op_db itself notes. They are linear.
BY_DIFFERENCES = ("as_strided_scatter",)


class Expected(NamedTuple):
    results: list[Any]
    gradients: dict[int, Any]


def mix(number: int, shape: Any) -> np.ndarray:
    """The gradient that a sample's result is given."""
    return np.random.default_rng(number).normal(size=tuple(shape)).astype("float32")


class Sample:
    """A function of `tensors`. The sample's other arguments are fixed."""

    def __init__(self, op: Any, number: int, given: Any) -> None:
        self.op, self.number = op, number
        self._leaves, self._structure = pytree.tree_flatten(
            (given.input, given.args, given.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
        )
        self._tensors = [x for x in self._leaves if isinstance(x, torch.Tensor)]
        self.trained = [n for n, x in enumerate(self._tensors) if x.requires_grad]

    def __str__(self) -> str:
        shown = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return f"sample {self.number} {pytree.tree_unflatten(shown, self._structure)}"[:200]

    def tensors(self) -> list[Any]:
        """Copies, with the same strides, since an operator may write to them."""
        return [copy.deepcopy(x.detach()) for x in self._tensors]

    def __call__(self, *tensors: Any) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        results = [x for x in pytree.tree_leaves(self.op(first, *args, **kwargs)) if x is not None]
        return [x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in results]

    def by_pytorch(self, precise: bool = False) -> Expected:
        tensors = [x.double() if precise and x.dtype is torch.float32 else x for x in self.tensors()]
        leaves = [tensors[n].requires_grad_() for n in self.trained]
        results = self(*tensors)
        terms = [
            (x * torch.tensor(mix(n, x.shape))).sum()
            for n, x in enumerate(results)
            if x.requires_grad and x.is_floating_point() and x.layout is torch.strided
        ]
        if self.op.name in BY_DIFFERENCES:
            return Expected(results, {n: self._linear_gradient(n) for n in self.trained})
        gradients = torch.autograd.grad(terms, leaves, materialize_grads=True) if terms and leaves else ()
        return Expected(results, dict(zip(self.trained, gradients, strict=False)))

    def _linear_gradient(self, n: int) -> Any:
        """What a 1 in each element of an operand gives, with zeros everywhere else."""
        tensors, terms = [x.zero_() for x in self.tensors()], []
        for place in np.ndindex(tensors[n].shape):
            tensors[n].zero_()[place] = 1
            (result,) = self(*tensors)
            terms.append(float((result * torch.tensor(mix(0, result.shape))).sum()))
        return torch.tensor(terms).reshape(tensors[n].shape)

    @functools.cached_property
    def expected(self) -> Expected:
        return self.by_pytorch()


@functools.cache
def operators() -> dict[str, Any]:
    """By name, without those that are left aside."""
    from torch.testing._internal import common_methods_invocations as database

    # With its seed left alone, a sample that draws at random gives itself away.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {
        ".".join(filter(None, (op.name, op.variant_test_name))): op
        for op in database.op_db
        if op.name.split(".")[0] not in FAMILIES and op.name.split(".")[-1] not in RANDOM + UNINITIALISED
    }


def _given(op: Any) -> Iterator[Any]:
    dtypes = [x for x in (torch.float32, torch.int64, torch.complex64) if x in op.supported_dtypes("cpu")]
    for dtype in dtypes[:1]:
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        yield from op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype.is_floating_point)


def samples_of(name: str, most: int | None) -> list[Sample]:
    """A seeded choice among those that PyTorch can run on the CPU, and that draw nothing at random.

    They are in float32, or in int64 or complex64 where the operator takes no floats.
    """
    op, found = operators()[name], []
    torch.manual_seed(0)
    samples = [Sample(op, number, given) for number, given in enumerate(_given(op))]
    random.Random(name).shuffle(samples)
    for sample in samples:
        before = torch.get_rng_state()
        with contextlib.suppress(Exception):
            on_cpu = {x.device.type for x in sample.expected.results} == {"cpu"}
            if on_cpu and torch.equal(before, torch.get_rng_state()):
                found.append(sample)
        if len(found) == most:
            break
    return sorted(found, key=lambda sample: sample.number)
