"""Writes operators.md from the Graph's methods and the operator table."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradkiln.frontend import initializers
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.operators import (
    attention,
    cumulative,
    einsum,
    functions,
    grids,
    grouped,
    images,
    indexing,
    leaves,
    loops,
    losses,
    matmul,
    norm,
    ordering,
    pointwise,
    reduce,
    resizing,
    shape,
    views,
    volumes,
)
from gradkiln.ir.ops import OPS, Kind

PAGE = Path(__file__).parent / "reference" / "operators.md"

GROUPS: dict[str, type] = {
    "Leaves": leaves.Leaves,
    "The graph": Graph,
    "Pointwise": pointwise.Pointwise,
    "Functions of floats": functions.Functions,
    "Shape": shape.Shaping,
    "Windows and diagonals": views.Views,
    "Reduce": reduce.Reduce,
    "Cumulative": cumulative.Cumulative,
    "Loops": loops.Loops,
    "Order": ordering.Ordering,
    "Gather and scatter": indexing.Indexing,
    "Matmul": matmul.Matmul,
    "Groups of rows": grouped.Grouped,
    "Einsum": einsum.Einsum,
    "Norm": norm.Norm,
    "Attention": attention.Attention,
    "Images": images.Images,
    "Volumes": volumes.Volumes,
    "Resizing": resizing.Resizing,
    "Grids": grids.Grids,
    "Losses": losses.Losses,
}

# Where the module's docstring is for those who work on it.
LEADS = {"Loops": "A loop's body is recorded and compiled once, whatever its length."}

INTRODUCTION = """\
# Operators

Every method of `gk.Graph`. Where this page is silent, a method means what PyTorch's does, and the shape and
reduce groups follow NumPy. `python docs/generate_operators.py` writes this page.

## Tensors

A Tensor has `.shape` and `.dtype`, and no methods. It takes `+ - * / ** @ < <= > >=`, unary minus, `abs` and
indexing, and a bool one takes `& | ~`. `q, k, v = x` unpacks a first axis of fixed size. A Python number
or an array may stand wherever a tensor does. The dtypes are `float32`, `int32` and `bool`. Tensors of
different dtypes never mix without `g.cast`. A tensor has from 1 to 2^40 elements, and at most 2^31 - 1 along
one axis; see [large tensors](../guide/sessions.md#large-tensors).
`==` and `!=` ask whether two tensors are one object, and operators refuse their result: use `g.equal`.

Shapes are checked as the graph is built:

```
ShapeError: matmul needs equal inner sizes, but got [64, 784] @ [256, 10]
  at model.py:14: logits = h @ w2
```

## Named sizes

A string in an input's shape names a size that may vary. It appears in `.shape`, takes `+ - * // %`, and can
be used in other shapes, as a slice bound or as a number.

```python
tokens = g.input("tokens", ["batch", "seq"], dtype="int32")
batch, seq = tokens.shape
h = g.embedding(tokens, table) + positions[:seq]
rows = g.reshape(h[:, :-1], [batch * (seq - 1), -1])
```

Two sizes match only if they are equal whatever the names stand for: `"batch"` does not match 32, and half of
`"height"`, doubled, does not match `"height"`. Where a named size is involved, a slice is not clamped: it
is refused at the sizes for which it does not fit.

## Ids out of range

An id, index or class out of range raises an error and touches no other memory.

| the ids are | the error comes |
| --- | --- |
| a constant | when the operator is declared |
| an input | when the array is given |
| computed, or a slice of an input | from the next wait or read after the step, which has changed nothing |

## Modes and gradients

`step` and `backward` run in training mode, and `run` in evaluation mode. Only `dropout` and `batch_norm`
differ between them. A random draw depends on the seed, the number of earlier draws in the same mode, and
the operator's place among the graph's random ones. Its bits are the same on every device.

A gradient from `g.grad` can be differentiated again, any number of times.
"""


def _row(name: str, member: Any) -> str:
    if not isinstance(member, property):
        signature = inspect.signature(member)
        kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        name += str(inspect.Signature(kept))
    text = " ".join((inspect.getdoc(member) or "").split()).replace("|", "\\|")
    return f"| `{name}` | {text} |"


def _section(title: str, lead: str | None, members: dict[str, Any]) -> Iterator[str]:
    yield from (f"## {title}", "", *([lead.strip(), ""] if lead else []))
    yield from ("| name | meaning |", "| --- | --- |")
    yield from (_row(name, member) for name, member in members.items() if not name.startswith("_"))
    yield ""


def _primitives() -> Iterator[str]:
    yield from (
        "## Primitives",
        "",
        "The methods above expand to these, which are what a dump of the IR shows.",
    )
    yield from ("", "| kind | with a gradient rule | without |", "| --- | --- | --- |")
    for kind in Kind:
        ops = [op for op in OPS.values() if op.kind is kind]
        cells = (" ".join(f"`{op.name}`" for op in ops if bool(op.gradient) == has) for has in (True, False))
        yield f"| {kind.value} | {' | '.join(cells)} |"


def render() -> str:
    lines = [INTRODUCTION]
    for title, group in GROUPS.items():
        lead = LEADS.get(title) or inspect.getdoc(inspect.getmodule(group))
        lines += _section(title, lead, dict(vars(group)))
    makers: list[Callable[..., Any]] = [
        initializers.normal,
        initializers.uniform,
        initializers.kaiming_normal,
        initializers.xavier_uniform,
    ]
    lines += _section("Initializers", initializers.__doc__, {maker.__name__: maker for maker in makers})
    return "\n".join([*lines, *_primitives(), ""])


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
