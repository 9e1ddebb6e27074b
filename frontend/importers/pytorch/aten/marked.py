"""The operators of `marks.py`. A token's value is a tuple, which the reader passes on as it is."""

import functools
from collections.abc import Sequence
from typing import Any

from .....ir.types import Origin
from ....analysis.traversal import ordered
from ....graph import Graph
from ....tensor import Tensor
from ...common.effects import only_if, reading, tied
from ...common.refusals import refuse_unless
from ...common.values import Value, tensor
from .call import Call, Converter, each


def _tensors(g: Graph, values: Sequence[Value]) -> list[Tensor]:
    return [tensor(g, x) for x in values]


def _joint(c: Call) -> tuple[Tensor | None]:
    """Constants need no gradient."""
    if not any(isinstance(x, Tensor) for x in c["inputs"]):
        return (None,)
    inputs = _tensors(c.g, c["inputs"])
    with c.g._for_custom_gradient(None):
        return (c.g._overridden(inputs, [])[0],)


def _custom(c: Call) -> Value:
    (joint,), x = c["joint"], c.x
    with c.g._for_custom_gradient(None):
        return c["x"] if joint is None else c.g._node("custom", (x, joint), x._type, place=c["place"])


def _hooked(c: Call) -> Value:
    with c.g._for_custom_gradient(None):
        return c.g._overridden([c.x], [c.x])[1][0] if isinstance(c["x"], Tensor) else c["x"]


def _is_custom(x: Value) -> bool:
    return isinstance(x, Tensor) and x._op == "custom"


def _incoming(c: Call) -> Value:
    with c.g._for_custom_gradient(None):
        return c.g._incoming(c.x) if _is_custom(c["x"]) else c["x"]


def _rule(c: Call) -> tuple[()]:
    if isinstance(c["incoming"], Tensor) and c["incoming"]._op == "incoming":
        (output,) = c["incoming"]._args
        joint, given = output._args[1], dict(zip(c["places"], _tensors(c.g, c["gradients"]), strict=True))
        made = {x._op for x in reading(c.g, list(given.values()), output._number)}
        refuse_unless(
            not {"grad", "random", "incoming"} <= made,
            "a backward that repeats random draws is not supported: use torch.utils.checkpoint",
        )
        with c.g._for_custom_gradient(None):
            c.g._set_rule(joint, [given.get(place) for place in range(len(joint._args))])
    return ()


def _watched(c: Call) -> Tensor:
    """A tensor of its own, even for a constant: nothing is worked out past a requirement."""
    return c.g._required(c.x, 1, "is watched")


def _grad(c: Call) -> tuple[Tensor, ...]:
    g, inputs = c.g, _tensors(c.g, c["inputs"])
    outputs, given = _tensors(g, c["outputs"]), _tensors(g, c["given"])
    total: Any = sum(g.sum_all(y * x) for y, x in zip(outputs, given, strict=True))
    if not set(inputs).isdisjoint(ordered(g, given, True)):
        # The given gradients are constants to this derivative, but not to a later one.
        with g._for_custom_gradient(None):
            joint, (total,) = g._overridden(outputs, [total])
            g._set_rule(joint, given)
    return tuple(g.grad(total, inputs))


def _finish(c: Call) -> tuple[Tensor, ...]:
    g, outputs = c.g, _tensors(c.g, c["outputs"])
    for holds, problem, origin in (token for token in c["tokens"] if token):
        if isinstance(holds, Tensor) or not holds:
            holds = tensor(g, holds)
            outputs = tied(
                g, outputs, holds, "check", origin, functools.partial(g._asserted, problem=problem)
            )
    return tuple(outputs)


def _leave_branch(c: Call) -> tuple[Tensor, ...]:
    results = _tensors(c.g, c["results"])
    taken, start = c["entered"]
    only_if(c.g, taken, start, results)
    return tuple(results)


MARKED: dict[str, Converter] = {
    "joint.default": _joint,
    "custom.default": _custom,
    "hooked.default": _hooked,
    "incoming.default": _incoming,
    "rule.default": _rule,
    "watched.default": _watched,
    "grad.default": _grad,
    "check.default": lambda c: (
        c["holds"],
        c["problem"],
        Origin(c["file"], c["line"]) if c["file"] else None,
    ),
    "enter_branch.default": lambda c: (c.x, len(c.g._nodes)),
    "leave_branch.default": _leave_branch,
    "finish.default": _finish,
    **each("_is_all_true", lambda c: c.g.min(c.x) if c.x.shape else c.x),
    **each("_is_any_true", lambda c: c.g.max(c.x) if c.x.shape else c.x),
}
