"""What becomes of an operand's axes in an operator's result. The sizes may be named ones."""

from enum import Enum
from typing import Any, NamedTuple

from ..types import Shape, TensorType


class Role(Enum):
    """Which indices of an operand's axis are read at index i of the result's axis `to`."""

    KEPT = "kept"  # i alone, and the result does not depend on what i is
    BROADCAST = "broadcast"  # its only one
    SHIFTED = "shifted"  # at most one, which the attributes and the sizes settle
    WINDOWED = "windowed"  # those of a window that moves with i, and may hang over the ends
    ORDERED = "ordered"  # none after i, so a longer axis leaves the earlier results as they are
    INDEXED = "indexed"  # those that another operand's values name
    REDUCED = "reduced"  # all, and their order does not matter
    REGROUPED = "regrouped"  # it is split or merged, and all elements keep their row-major order
    MIXED = "mixed"  # any: this is never wrong


# With these, what stands at one index of an axis never meets what stands at another.
APART = (Role.KEPT, Role.BROADCAST)


class Fate(NamedTuple):
    """`to` is the result's axis that takes this one's place, if one does.

    Reduced axes of one `group`, such as a matmul's inner ones, are run over together.
    """

    role: Role
    to: int | None = None
    group: int = 0


# For each operand, the fate of each of its axes.
Fates = list[tuple[Fate, ...]]


def kept(*axes: int) -> tuple[Fate, ...]:
    return tuple(Fate(Role.KEPT, axis) for axis in axes)


def reduced(*groups: int) -> tuple[Fate, ...]:
    return tuple(Fate(Role.REDUCED, None, group) for group in groups)


def along(role: Role, x: TensorType, *axes: int) -> tuple[Fate, ...]:
    """Each axis stays in its place. `axes` have that role, and the others are kept."""
    return tuple(Fate(role if axis in axes else Role.KEPT, axis) for axis in range(len(x.shape)))


def broadcast_into(shape: Shape, x: TensorType) -> tuple[Fate, ...]:
    return tuple(
        Fate(Role.KEPT, to)
        if to >= 0 and size == shape[to]
        else Fate(Role.BROADCAST, to if to >= 0 else None)
        for to, size in enumerate(x.shape, len(shape) - len(x.shape))
    )


def elementwise(y: TensorType, *operands: TensorType, **_: Any) -> Fates:
    return [broadcast_into(y.shape, x) for x in operands]


def mixed(y: TensorType, *operands: TensorType, **_: Any) -> Fates:
    return [(Fate(Role.MIXED),) * len(x.shape) for x in operands]
