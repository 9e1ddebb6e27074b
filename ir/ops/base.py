"""What an entry of the operator table holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from ..support.errors import ShapeError
from ..types import Shape, TensorType, show, with_rank
from .axes import Fates, elementwise


class Kind(Enum):
    """How kernels treat an operator."""

    LEAF = "leaf"  # lives in memory
    GENERATOR = "generator"  # has no operands, and is computed wherever it is used
    POINTWISE = "pointwise"
    MOVEMENT = "movement"  # each element is one element of an operand, or a fill value
    REDUCE = "reduce"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    SCATTER = "scatter"
    OTHER = "other"  # any other that has a template: all else that is known of it is in its entry
    LOOP = "loop"  # runs a body, whose kernels planning repeats
    COLLECTIVE = "collective"  # made by all the ranks together, outside every kernel
    MARKER = "marker"  # an instruction to autodiff, which removes it


ANCHORS = (Kind.REDUCE, Kind.CONTRACTION, Kind.ATTENTION, Kind.SCATTER, Kind.OTHER, Kind.LOOP)
RESULT = "result"


class Cost(NamedTuple):
    """Computing each element of the result once.

    flops   the rough arithmetic, with a multiply-add as two; for a movement, that of finding the elements
    reads   for each operand, how many elements are read, counting each as often as it is used
    reused  the operands whose uses of an element come together, so that it is fetched once
    """

    flops: int
    reads: Sequence[int]
    reused: Sequence[int] = ()


def one_sweep(y: TensorType, *operands: TensorType) -> Cost:
    """A flop for each element of each operand."""
    sizes = [x.size for x in operands]
    return Cost(sum(sizes), sizes)


@dataclass(frozen=True)
class Op:
    """A primitive. Its callables take the operands by position and the attributes by name.

    infer      operand types to the result's type; raises ShapeError
    reference  the meaning, in NumPy
    gradient   `(b, g, y, *operands, **attrs)` to one gradient, or None, per operand. `b` is the Builder,
               `y` the result and `g` its gradient. A gradient may keep the result's broadcast shape.
    code       for pointwise operators, `(m, *scalars, **attrs)` to a scalar; `m` is the back end's Math
    relax      Relax's own operator of the same meaning, if it has one
    flops      for pointwise operators, the rough cost of one element
    axes       `(y, *operands, **attrs)`, all types, to the Fate of each axis of each operand
    work       `(y, *operands)`, all types, to its Cost
    least      `(y, *operands, **attrs)` to the flops that no kernel can avoid, if fewer than `work` says, in
               named parts. The results of one call share the parts of equal name
    results    their names, if there are several. Each is a value of its own, and all but the first have their
               number as the attribute `result`. Only `gradient` takes them together, with no such attribute:
               `y` and `g` are then lists, and `g` has None for a result that no gradient reaches
    count      `(**attrs)` to the number of results, if that varies. They then share one name

    Only a pointwise operator, or one without operands, may leave out `axes` and `work`.
    """

    name: str
    kind: Kind
    infer: Callable[..., TensorType]
    reference: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    code: Callable[..., Any] | None = None
    relax: str | None = None
    flops: int = 1
    axes: Callable[..., Fates] | None = None
    work: Callable[..., Cost] | None = None
    least: Callable[..., dict[str, int]] | None = None
    results: tuple[str, ...] = ()
    count: Callable[..., int] | None = None

    def __post_init__(self) -> None:
        if self.kind not in (Kind.LEAF, Kind.GENERATOR, Kind.POINTWISE) and not (self.axes and self.work):
            raise TypeError(
                f"the {self.kind.value} operator {self.name} must state its `axes` and its `work`"
            )

    def result_name(self, attrs: Mapping[str, Any]) -> str:
        return self.results[attrs.get(RESULT, 0)] if self.results and not self.count else self.name

    def result_count(self, attrs: Mapping[str, Any]) -> int:
        return self.count(**attrs) if self.count else len(self.results) or 1

    def fates(self, y: TensorType, operands: Sequence[TensorType], attrs: Mapping[str, Any]) -> Fates:
        return (self.axes or elementwise)(y, *operands, **attrs)

    def cost(self, y: TensorType, operands: Sequence[TensorType]) -> Cost:
        if self.work:
            return self.work(y, *operands)
        size, count = y.size if operands else 0, len(operands)
        return Cost(self.flops * size, [size] * count, range(count))


def for_result(attrs: Mapping[str, Any], number: int = 0) -> dict[str, Any]:
    """From the attributes of any result of a call, those of the result with that number."""
    shared = {key: value for key, value in attrs.items() if key != RESULT}
    return shared | {RESULT: number} if number else shared


def require(holds: bool, op: str, need: str, *got: TensorType) -> None:
    if not holds:
        raise ShapeError(f"{op} needs {need}, but got {' and '.join(map(str, got))}")


def broadcast(op: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*(with_rank(shape, rank) for shape in shapes), strict=True):
        wide = {size for size in sizes if size != 1}
        if len(wide) > 1:
            raise ShapeError(f"{op} cannot broadcast {' with '.join(map(show, shapes))}")
        result.append(wide.pop() if wide else 1)
    return tuple(result)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
