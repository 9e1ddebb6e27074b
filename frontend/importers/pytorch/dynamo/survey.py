"""What a captured graph does in eager PyTorch, apart from the values: found by running it on fake tensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .....ir.types import Shape, TensorType
from ...common.refusals import refuse_unless
from ..aten.call import dtype_name
from ..hooks import backward_steps
from .captured import Captured


class Layout(NamedTuple):
    """A tensor with no gaps. `order` has its axes from the outermost in memory, as `type` does.

    Where a plan is built for bounds, its elements come first in memory of the flat type `room`.
    """

    shape: Shape
    strides: Shape
    order: Shape
    permuted: bool
    type: TensorType
    dtype: Any
    device: Any
    room: TensorType | None = None

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]


def layout_of(x: Any) -> Layout:
    """Its own, or if it has gaps or repeats, that of a copy."""
    shape, order = tuple(x.shape), tuple(range(x.ndim))
    refuse_unless(
        all(type(size) is int for size in shape),
        "the shape of a result depends on values: keep every element, and mask with torch.where",
    )
    if not x.is_contiguous() and 0 not in x.stride():
        order = tuple(sorted(order, key=lambda axis: -x.stride(axis)))
    dense = x if x.permute(order).is_contiguous() else torch.empty_permuted(shape, order, device="meta")
    type_ = TensorType(tuple(shape[axis] for axis in order), dtype_name(x.dtype))
    return Layout(shape, dense.stride(), order, list(order) != sorted(order), type_, x.dtype, x.device)


class Result(NamedTuple):
    """A tensor that is computed. `reaches` has the inputs that its gradient flows to."""

    node: Any
    layout: Layout
    reaches: frozenset[int]


class Output(NamedTuple):
    """The tensor at `base` among the inputs and then the results, or a view of that."""

    base: int
    view: tuple[Shape, Shape, int] | None = None
    detached: bool = False


class Number(NamedTuple):
    """What is returned and is no tensor: `value`, unless the host works out `node` in each call."""

    node: Any
    value: Any


class Survey(NamedTuple):
    """`rewritten` has, for each input that is changed in a way that has a gradient, its result.

    `saved` are the inputs that eager PyTorch's backward pass reads.
    """

    inputs: list[Layout]
    results: list[Result]
    outputs: list[Output | Number]
    rewritten: dict[int, int]
    grad_enabled_after: bool
    saved: frozenset[int]

    @property
    def differentiable(self) -> list[int]:
        return [n for n, result in enumerate(self.results) if result.reaches]


def _memory(x: Any) -> int:
    return x.untyped_storage()._cdata


def _overlap(tensors: Sequence[Any]) -> bool:
    if len(tensors) < 2:
        return False
    taken = torch.zeros(tensors[0].untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    for x in tensors:
        own = taken.as_strided(x.shape, x.stride(), x.storage_offset())
        if own.any():
            return True
        own.fill_(True)
    return False


def _as_output(x: Any, base: Any, number: int) -> Output:
    if x is base:
        return Output(number)
    refuse_unless(x.dtype is base.dtype, "it returns a tensor's memory as another dtype")
    refuse_unless(not x.is_conj() and not x.is_neg(), "it returns a view with a lazy sign")
    view = tuple(x.shape), x.stride(), x.storage_offset() - base.storage_offset()
    return Output(number, view, not x.requires_grad)


def _autocast_state() -> list[tuple[bool, Any]]:
    return [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]


class _Surveyor:
    def __init__(self, captured: Captured, inputs: Sequence[Any], numbers: Mapping[Any, Any]) -> None:
        self._captured, self._given, self._numbers = captured, inputs, numbers
        grad_enabled, autocast = torch.is_grad_enabled(), _autocast_state()
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), torch.enable_grad():
            leaves = [self._like(x).requires_grad_(x.requires_grad) for x in inputs]
            # A leaf may not be changed in place.
            self._inputs = [x if not x.requires_grad else self._like(x).copy_(x) for x in leaves]
            self._steps = {x.grad_fn: n for n, x in enumerate(self._inputs) if x.grad_fn}
            torch.set_grad_enabled(grad_enabled)
            self._saved: set[int] = set()
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: self._saved.add(_memory(x)), lambda _: None
            ):
                self._values = captured.run(self._inputs, numbers, {})
            self._grad_enabled_after = torch.is_grad_enabled()
        refuse_unless(_autocast_state() == autocast, "it leaves autocast switched: use `with torch.autocast`")
        self._results: dict[Any, Result] = {}

    @staticmethod
    def _like(x: Any) -> Any:
        strides = layout_of(x).strides if x.requires_grad and 0 in x.stride() else x.stride()
        return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)

    def _result(self, node: Any) -> int:
        if node not in self._results:
            x = self._values[node]
            reaches = frozenset(self._steps[step] for step in backward_steps([x]) if step in self._steps)
            refuse_unless(
                reaches or not x.requires_grad, "it returns a tensor that it made to require a gradient"
            )
            self._results[node] = Result(node, layout_of(x), reaches)
        return list(self._results).index(node)

    def _outputs(self) -> list[Output | Number]:
        """Tensors that share elements must still do so, in case one of them is changed later."""
        values, first = self._values, len(self._inputs)
        tensors = {x: y for x, y in values.items() if isinstance(y, torch.Tensor) and x not in self._numbers}
        inputs = {_memory(x): n for n, x in enumerate(self._inputs)}
        sharing = defaultdict(list)
        for node in dict.fromkeys(x for x in self._captured.outputs if x in tensors):
            sharing[_memory(values[node])].append(node)
        found: dict[Any, Output] = {}
        for memory, nodes in sharing.items():
            if memory in inputs:
                base, number = self._inputs[inputs[memory]], inputs[memory]
                plain = base.stride() == self._given[number].stride()
                refuse_unless(plain, "it returns a view of an expanded tensor that requires a gradient")
            elif _overlap([values[node] for node in nodes]):
                root = next(node for node, x in tensors.items() if _memory(x) == memory)
                base, number = values[root], first + self._result(root)
                whole = layout_of(base).strides == base.stride()
                refuse_unless(whole, "it returns overlapping views of a tensor that has gaps")
            else:
                found |= {node: Output(first + self._result(node)) for node in nodes}
                continue
            found |= {node: _as_output(values[node], base, number) for node in nodes}
        return [found.get(node) or self._number(node) for node in self._captured.outputs]

    def _number(self, node: Any) -> Number:
        if node in self._numbers:
            return Number(node, None)
        value = self._values[node] if isinstance(node, torch.fx.Node) else node
        refuse_unless(
            value is None or isinstance(value, int | float | torch.Size),
            f"it returns a {type(value).__name__}, as of a tensor's value: keep it a tensor",
        )
        return Number(None, value)

    def _check_offsets(self) -> None:
        """Dynamo lets an input start anywhere in its storage from one call to the next."""
        shifted = {
            _memory(x) for x, own in zip(self._inputs, self._given, strict=True) if own.storage_offset()
        }
        for node in self._captured.placed:
            refuse_unless(
                _memory(self._values[node.all_input_nodes[0]]) not in shifted,
                "as_strided names an offset in an input that does not start its storage: give it a clone",
            )

    def survey(self) -> Survey:
        self._check_offsets()
        outputs, rewritten = self._outputs(), {}
        for n, position in enumerate(self._captured.tensors):
            x = self._inputs[n]
            if x.requires_grad and self._steps.get(x.grad_fn) != n:
                rewritten[n] = self._result(self._captured.arguments[position])
        layouts, results = list(map(layout_of, self._given)), list(self._results.values())
        saved = frozenset(n for n, x in enumerate(self._inputs) if _memory(x) in self._saved)
        return Survey(layouts, results, outputs, rewritten, self._grad_enabled_after, saved)


def survey(captured: Captured, inputs: Sequence[Any], numbers: Mapping[Any, Any]) -> Survey:
    for x in inputs:
        kind = type(x).__name__
        refuse_unless(type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__, f"it is given a {kind}")
        refuse_unless(x.layout is torch.strided and not x.is_nested, "it is given a sparse or nested tensor")
        refuse_unless(
            torch.autograd.forward_ad.unpack_dual(x).tangent is None,
            "forward-mode gradients are not supported",
        )
    refuse_unless(
        not torch._C._are_functorch_transforms_active(), "torch.func's transforms are not supported"
    )
    return _Surveyor(captured, inputs, numbers).survey()
