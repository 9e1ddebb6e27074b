"""ONNX's Scan, whose body is a graph of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...graph import Graph
from ...tensor import Tensor
from ..common.refusals import refuse_unless
from ..common.values import Value, tensor


def scanned(
    g: Graph, body: Callable[[list[Tensor]], list[Value]], inputs: Sequence[Value], attrs: Mapping[str, Any]
) -> list[Value]:
    """`body` takes the carries and then the rows, and gives the next carries and then rows."""
    count = attrs["num_scan_inputs"]
    refuse_unless(0 < count <= len(inputs), f"it cannot scan {count} of its {len(inputs)} inputs")
    given, carries = [tensor(g, x) for x in inputs], len(inputs) - count

    def settings(side: str, tensors: Sequence[Tensor]) -> list[tuple[Tensor, int, int]]:
        axes, flips = (attrs.get(f"scan_{side}_{key}", [0] * len(tensors)) for key in ("axes", "directions"))
        fits = len(axes) == len(flips) == len(tensors)
        fits = fits and all(-len(x.shape) <= n < len(x.shape) for x, n in zip(tensors, axes, strict=True))
        refuse_unless(fits, f"needs an axis and a direction that fit each scanned {side}")
        return [(x, n % len(x.shape), flip) for x, n, flip in zip(tensors, axes, flips, strict=True)]

    def trip(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        made = [tensor(g, x) for x in body([*carry, *rows])]
        return made[:carries], made[carries:]

    sequences = []
    for x, axis, flip in settings("input", given[carries:]):
        moved = g.transpose(x, [axis, *(n for n in range(len(x.shape)) if n != axis)])
        sequences.append(moved[::-1] if flip else moved)
    results, stacks = g.scan(trip, given[:carries], sequences)
    for x, axis, flip in settings("output", stacks):
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(x.shape))]
        results.append(g.transpose(x[::-1] if flip else x, order))
    return list(results)
