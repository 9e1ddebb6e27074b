"""A region with named sizes, at other values of them than it was traced at."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .....ir.support.errors import GraphError
from .....ir.types import TensorType
from ....sizes import Dims, names_in, resolve
from .captured import Captured
from .region import Region, surveyed
from .survey import Layout, Number, Output, Survey


def _layout_at(layout: Layout, shape: Dims, sizes: Mapping[str, int], bounds: Mapping[str, int]) -> Layout:
    if not names_in(shape):
        return layout
    true, dtype = resolve(shape, sizes), layout.type.dtype
    return layout._replace(
        shape=true,
        strides=torch.empty_permuted(true, layout.order, device="meta").stride(),
        type=TensorType(tuple(true[axis] for axis in layout.order), dtype),
        room=TensorType((math.prod(resolve(shape, bounds)),), dtype),
    )


def resized(region: Region, sizes: Mapping[str, int], bounds: Mapping[str, int]) -> Survey:
    """Its inputs and results at those sizes, in memory that has room for the bounds."""
    found, count = region.survey, len(region.survey.inputs)
    layouts = [*found.inputs, *(each.layout for each in found.results)]
    layouts = [_layout_at(*each, sizes, bounds) for each in zip(layouts, region.shapes, strict=True)]
    results = [each._replace(layout=x) for each, x in zip(found.results, layouts[count:], strict=True)]
    return found._replace(inputs=layouts[:count], results=results)


def _may_differ(output: Output | Number) -> bool:
    if isinstance(output, Output):
        return output.view is not None
    return output.node is None and output.value is not None


def _outline(found: Survey) -> Any:
    return [(x.node, x.layout.shape, x.layout.order, x.reaches) for x in found.results], found.rewritten


def survey_at(
    region: Region,
    captured: Captured,
    inputs: Sequence[Any],
    numbers: Mapping[Any, Any],
    sizes: Mapping[str, int],
    bounds: Mapping[str, int],
) -> Survey:
    """For a call. The views and numbers that it returns are found by running it on fake tensors again."""
    found = resized(region, sizes, bounds)
    if not any(map(_may_differ, found.outputs)):
        return found
    own = surveyed(captured, inputs, numbers)
    if _outline(own) != _outline(found):
        raise GraphError("its results lie in memory in another way than at the sizes of its trace")
    return found._replace(outputs=own.outputs)
