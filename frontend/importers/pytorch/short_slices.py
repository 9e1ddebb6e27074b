"""Slices such as `x[:, :4]` of a named size, which are shorter where the size is below their bound.

PyTorch traces them for the example's side of the bound alone, unless it is told to assume nothing of sizes.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config

from ....ir.support.errors import GraphError
from ...arguments import INT_MAX
from ...graph import Graph
from ...sizes import least, named, names_in
from ..common.refusals import first_line
from .aten.call import arguments
from .aten.sizes import size_of
from .trace import Trace, Traced

log = logging.getLogger("gradkiln.import")


def _may_be_short(node: Any) -> bool:
    if node.target is not torch.ops.aten.slice.Tensor:
        return False
    given = arguments(node)
    size, start, end = given["self"].meta["val"].shape[given["dim"]], given["start"], given["end"]
    # A trace for sizes of 2 or more has settled smaller bounds.
    far = (isinstance(end, int) and 2 < end < INT_MAX) or (isinstance(start, int) and start < -2)
    return far and isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _with_no_size_of_one(program: Traced) -> Traced:
    """Such a trace takes no size for 1, where broadcasting and `squeeze` differ. Names have been checked."""
    above_one = {symbol: named(name) + 1 for symbol, name in program.names.items()}
    at_least_two = {symbol: named(name) + 1 // named(name) for symbol, name in program.names.items()}
    plain = {symbol: named(name) for symbol, name in program.names.items()}
    shapes = (getattr(node.meta.get("val"), "shape", ()) for node in program.exported.graph.nodes)
    conditions = dict(program.conditions)
    for expr in {size.node.expr for shape in shapes for size in shape if isinstance(size, torch.SymInt)}:
        if names_in(size_of(expr, plain)) and least(size_of(expr, above_one)) < 2:
            conditions[f"{size_of(expr, plain)} > 1"] = size_of(expr, at_least_two) - 1
    return program._replace(conditions=dict(sorted(conditions.items())))


def read_for_any_length(traced: Callable[[], Trace], read: Callable[[Trace], Graph]) -> Graph:
    """A module that needs such a slice's full length keeps the usual trace, with its conditions."""
    usual = traced()
    if usual.training.conditions and any(map(_may_be_short, usual.training.exported.graph.nodes)):
        try:
            with _config.patch(backed_size_oblivious=True):
                free = traced()
            evaluation = free.evaluation and _with_no_size_of_one(free.evaluation)
            return read(free._replace(training=_with_no_size_of_one(free.training), evaluation=evaluation))
        except GraphError as error:
            log.info("slices keep the length that they had in the example: %s", first_line(error))
    return read(usual)
