"""Low-rank adapters, added to the weights of a graph that is already declared."""

import contextlib
import fnmatch
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.ops import OPS, Kind
from ...ir.support.errors import GraphError
from ...ir.support.reachable import reachable
from ..analysis.graph_info import snapshot
from ..analysis.traversal import operands, stored_matrix
from ..arguments import as_int, as_list, as_real, need
from ..graph import Graph
from ..initializers import uniform
from ..recorder import current, current_operands, operator
from ..tensor import Tensor

_ROLES = ".lora_A.weight", ".lora_B.weight"
_NAMES_SHOWN = 12


class _Use(NamedTuple):
    """A product with a weight on its right, or a look-up of the weight's rows."""

    node: Tensor
    transposed: bool


def lora(g: Graph, targets: str | Sequence[str], rank: int, alpha: float) -> list[str]:
    """Adds `alpha / rank * B @ A` to each weight that `targets` match, and freezes all but the adapters.

    A target is a layer's name or its last parts, as "q_proj", or a shell pattern of parameters' names.
    The weight `name.weight` gains `name.lora_A.weight`, [rank, n_in], and `name.lora_B.weight`,
    [n_out, rank], which starts as zeros. Gives the names of the new parameters.
    """
    if not isinstance(g, Graph):
        raise GraphError(f"lora needs a Graph as its first argument, but got {type(g).__name__}")
    before = snapshot(g)
    try:
        _lora(g, targets, rank, alpha)
    except GraphError:
        vars(g).update(vars(before))
        raise
    return [name for name in g._parameters if name not in before._parameters]


@operator
def _lora(g: Graph, targets: str | Sequence[str], rank: int, alpha: float) -> None:
    rank = as_int(rank, "rank", 1)
    scale = as_real(alpha, "alpha", 0) / rank
    need(scale > 0, "a positive alpha", alpha)
    uses: dict[Tensor, list[_Use]] = {weight: [] for weight in _matching(g, targets)}
    for node in g._nodes:
        if node not in g._successors and (found := _weight_of(g, node)) and found[0] in uses:
            uses[found[0]].append(_Use(node, found[1]))
    successors: dict[Tensor, Tensor] = {}
    # The only nodes that still read the weights as they are stored.
    bases = [g._node("alias", (weight,), weight._type) for weight in uses]
    for base, its_uses in zip(bases, uses.values(), strict=True):
        successors |= _adapt(g, base, its_uses, rank, scale)
    for node in set(g._nodes).difference(bases):
        if successors.keys() & (args := operands(g, node)):
            g._rewired[node] = current_operands(successors, node._op, args)
    g._successors |= successors
    g._values += [successors[x] for x in g._values if x in successors and x not in uses]
    g._outputs = [current(successors, output) for output in g._outputs]
    g._frozen |= {name for name in g._parameters if not name.endswith(_ROLES)}


def _layer_name(name: str) -> str:
    return name.removesuffix(".weight")


def _matching(g: Graph, targets: str | Sequence[str]) -> list[Tensor]:
    patterns = sorted(targets) if isinstance(targets, set | frozenset) else as_list(targets)
    need(bool(patterns) and all(isinstance(each, str) for each in patterns), "names as targets", targets)
    state = {node._attrs["name"] for node in g._nodes if node._op == "read_state"}
    weights = [
        name
        for name, tensor in g._parameters.items()
        if len(tensor.shape) > 1 and name not in state and not name.endswith(_ROLES)
    ]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in weights if _matches(name, pattern)]
        if not found:
            kinds = list(dict.fromkeys(_layer_name(name).rpartition(".")[2] for name in weights))
            raise GraphError(
                f"no weight of two or more axes matches {pattern!r}; the graph's layers end in "
                f"{kinds[:_NAMES_SHOWN]}{' and more' * (len(kinds) > _NAMES_SHOWN)}"
            )
        chosen.update(found)
    taken = {*g._inputs, *g._parameters}
    for name in sorted(chosen):
        adapters = {_layer_name(name) + role for role in _ROLES}
        if adapters & taken:
            raise GraphError(f"{name!r} already has adapters, or their names are taken: {sorted(adapters)}")
        taken |= adapters
    return [g._parameters[name] for name in weights if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    return any(
        f".{each}".endswith(f".{pattern}") or fnmatch.fnmatchcase(each, pattern)
        for each in (name, _layer_name(name))
    )


def _weight_of(g: Graph, node: Tensor) -> tuple[Tensor, bool] | None:
    """The matrix that is a product's right operand or a look-up's table, and whether it is transposed."""
    if node._op != "matmul" and not (node._op == "take" and node._attrs["axis"] == 0):
        return None
    return stored_matrix(g, operands(g, node)[node._op == "matmul"])


def _adapt(g: Graph, base: Tensor, uses: list[_Use], rank: int, scale: float) -> dict[Tensor, Tensor]:
    """What stands for the weight and for each of its uses.

    Those uses go through the two thin factors, so that neither the sum nor its gradient is ever made. Any
    other, such as a convolution, reads the sum.
    """
    (weight,) = base._args
    deciding = min(uses, key=lambda use: use.node._op != "matmul", default=None)
    inputs_first = deciding is not None and not deciding.transposed
    n_out, n_in = weight.shape[::-1] if inputs_first else (weight.shape[0], math.prod(weight.shape[1:]))
    name, bound = _layer_name(weight._attrs["name"]), n_in**-0.5
    a = g.parameter(name + _ROLES[0], [rank, n_in], uniform(-bound, bound))
    b = g.parameter(name + _ROLES[1], [n_out, rank], 0.0)
    # Their product has the weight's own layout.
    left, right = (g.transpose(a), g.transpose(b)) if inputs_first else (b, a)
    with g._precise_if(weight in reachable(g._precise, lambda node: _moved_from(g, node))):
        successors = {weight: base + g.reshape((left * scale) @ right, weight.shape)}
    for node, transposed in uses:
        with _in_place_of(g, node):
            wide, down, up = map(g.transpose, (base, right, left)) if transposed else (base, left, right)
            if node._op == "matmul":
                x = operands(g, node)[0]
                whole, thin = x @ wide, x @ down
            else:
                whole, thin = (g._emit("take", each, operands(g, node)[1], axis=0) for each in (wide, down))
            successors[node] = whole + (thin * scale) @ up
    return successors


def _moved_from(g: Graph, node: Tensor) -> tuple[Tensor, ...]:
    """The operands of a node in full precision, and of one that only rearranges them."""
    moves = node._op == "alias" or (node._op in OPS and OPS[node._op].kind is Kind.MOVEMENT)
    return operands(g, node) if moves or node in g._precise else ()


@contextlib.contextmanager
def _in_place_of(g: Graph, node: Tensor) -> Iterator[None]:
    """New nodes belong to that node's layer, line and precision."""
    outer, (g._scope, g._origin) = (g._scope, g._origin), (node._scope, node._origin)
    try:
        with g._precise_if(node in g._precise):
            yield
    finally:
        g._scope, g._origin = outer
