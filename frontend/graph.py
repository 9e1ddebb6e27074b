"""The Graph itself: its outputs, its layers, and edits of what has been declared."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.state.storage import STORAGES
from ..ir.support.errors import GradientError, GraphError
from ..ir.types import Origin, TensorType
from .analysis.traversal import needed_with_rules, operands
from .arguments import need
from .operators.attention import Attention
from .operators.cumulative import Cumulative
from .operators.einsum import Einsum
from .operators.gradients import Gradients
from .operators.grids import Grids
from .operators.grouped import Grouped
from .operators.images import Images
from .operators.indexing import Indexing
from .operators.leaves import Leaves
from .operators.loops import Loops
from .operators.losses import Losses
from .operators.matmul import Matmul
from .operators.norm import Norm
from .operators.ordering import Ordering
from .operators.pointwise import Pointwise
from .operators.reduce import Reduce
from .operators.resizing import Resizing
from .operators.shape import Shaping
from .operators.views import Views
from .operators.volumes import Volumes
from .recorder import current, operator
from .tensor import Tensor


class Source(NamedTuple):
    """What can go wrong in an operator of an imported model, and the line that called it."""

    problem: str
    origin: Origin | None
    # Those of the operator's integer result.
    bits: int = 32


class Graph(
    Leaves,
    Pointwise,
    Shaping,
    Views,
    Reduce,
    Cumulative,
    Ordering,
    Indexing,
    Matmul,
    Grouped,
    Einsum,
    Norm,
    Attention,
    Images,
    Volumes,
    Resizing,
    Grids,
    Losses,
    Gradients,
    Loops,
):
    """Each method checks its shapes and dtypes, and gives a Tensor. Nothing is computed until a build."""

    def __init__(self) -> None:
        super().__init__()
        self._in_full_precision = False
        self._precise: set[Tensor] = set()
        # Integer arithmetic that an imported model does in 64 bits, its casts of floats, and its divisors.
        self._must_fit: dict[Tensor, Source] = {}

    def _node(self, op: str, args: tuple[Tensor, ...], type: TensorType, **attrs: Any) -> Tensor:
        node = super()._node(op, args, type, **attrs)
        # An outer product, as of positions and rotary frequencies, would gain nothing from being rounded.
        if self._in_full_precision or (op == "matmul" and args[0].shape[-1] == 1):
            self._precise.add(node)
        return node

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The inputs by name."""
        return dict(self._inputs)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters by name, trainable or not."""
        return dict(self._parameters)

    @property
    def outputs(self) -> list[Tensor] | dict[str, Tensor]:
        """The list or dict given to `set_outputs`."""
        if self._output_names is None:
            return list(self._outputs)
        return dict(zip(self._output_names, self._outputs, strict=True))

    @operator
    def set_outputs(self, outputs: Sequence[Tensor] | Mapping[str, Tensor]) -> None:
        """Chooses what the graph computes, as a list or by name. The first output is the default loss."""
        given: Any = [outputs] if isinstance(outputs, Tensor) else outputs
        need(isinstance(given, list | tuple | Mapping) and len(given) > 0, "a list or dict of tensors", given)
        names = list(given) if isinstance(given, Mapping) else None
        need(all(isinstance(name, str) for name in names or ()), "names that are strings", names)
        tensors = given if names is None else given.values()
        self._outputs = [current(self._successors, self._own(x)) for x in tensors]
        self._output_names = names

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """`with g.scope(name):` marks the values made inside as one layer. It changes no names."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"scope needs a name, but got {name!r}")
        outer, self._scope = self._scope, (*self._scope, name)
        try:
            yield
        finally:
            self._scope = outer

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """`with g.full_precision():` keeps the operators made inside, and their gradients, in float32.

        That holds in a build of any [precision](../guide/precision.md#keeping-a-part-in-float32).
        """
        with self._precise_if(True):
            yield

    @contextlib.contextmanager
    def _precise_if(self, precise: bool) -> Iterator[None]:
        outer, self._in_full_precision = self._in_full_precision, precise
        try:
            yield
        finally:
            self._in_full_precision = outer

    @contextlib.contextmanager
    def _in_place_of(self, node: Tensor) -> Iterator[None]:
        """New nodes belong to that node's layer, line and precision."""
        outer, (self._scope, self._origin) = (self._scope, self._origin), (node._scope, node._origin)
        try:
            with self._precise_if(node in self._precise):
                yield
        finally:
            self._scope, self._origin = outer

    def _updated_in_place(self) -> set[str]:
        return {node._attrs["name"] for node in self._nodes if node._op == "read_state"}

    def _overflow_sources(self) -> list[Source]:
        """Each has a fault code. The highest code wins, so the earliest comes last: it is the cause."""
        return list(dict.fromkeys(self._must_fit.values()))[::-1]

    def _parameters_like(self, pattern: str) -> set[str]:
        need(isinstance(pattern, str), "a pattern", pattern)
        names = {name for name in self._parameters if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not names:
            raise GraphError(f"no parameter matches {pattern!r}; the graph has {list(self._parameters)}")
        return names

    @operator
    def freeze(self, pattern: str, storage: str | None = None) -> None:
        """Stops training the parameters whose names match a shell pattern, such as "encoder.*".

        With a `storage` of "bf16", "fp16", "int8" or "nf4", a Session
        [holds them so](../guide/stored-weights.md), but for those of fewer than two axes.
        """
        need(storage is None or str(storage) in STORAGES, f"a storage among {STORAGES}", storage)
        names = self._parameters_like(pattern)
        self._frozen |= names
        if storage:
            self._storage |= {name: storage for name in names if len(self._parameters[name].shape) > 1}

    @operator
    def unfreeze(self, pattern: str) -> None:
        """Trains the parameters that match again, in float32. Running statistics and caches stay frozen."""
        self._frozen -= self._parameters_like(pattern) - self._updated_in_place()

    @operator
    def replace(self, old: Tensor, new: Tensor) -> None:
        """Makes every use of `old` so far, outputs included, read `new`. `new` may be built from `old`."""
        need(self._own(old)._type == self._own(new)._type, "tensors of one shape and dtype", old, new)
        if old._op == "parameter" and old in self._successors:
            raise GraphError(f"{old!r} has adapters, so nothing can stand in for it")
        old, new = current(self._successors, old), current(self._successors, new)
        kept = needed_with_rules(self, [new])
        users = [node for node in self._nodes if old in operands(self, node) and node not in kept]
        if any(node._op == "read_state" for node in users):
            raise GraphError(f"{old!r} is updated in place, so nothing can stand in for it")
        for node in users:
            self._rewired[node] = tuple(new if arg is old else arg for arg in operands(self, node))
        self._outputs = [new if output is old else output for output in self._outputs]

    @operator
    def grad(self, y: Tensor, wrt: Any) -> Any:
        """The gradient of the one number `y` with respect to a tensor, or a list for a list of them.

        The result can itself be differentiated. It is zero where `y` does not depend on the tensor.
        """
        several = isinstance(wrt, list | tuple)
        targets = [self._own(x) for x in (wrt if several else [wrt])]
        if self._own(y)._type.size != 1 or y.dtype != "float32":
            raise GradientError(f"grad needs one float32 number to differentiate, but got {y._type}")
        for x in targets:
            if x.dtype != "float32":
                raise GradientError(f"grad needs float32 to differentiate by, but got {x._type}")
        gradients = [self._emit("grad", y, x) for x in targets]
        return gradients if several else gradients[0]

    def custom_gradient(
        self, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """A function that computes `forward(*inputs)`, with [its own gradient](../guide/custom-gradients.md).

        `backward(gradient, output, *inputs)` returns a gradient or None for each input. Where `forward`
        returns a tuple, `gradient` and `output` are tuples too.
        """
        return self._differentiated_by(forward, backward)
