"""Low-rank adapters, added to the weights of a graph that is already declared."""

import fnmatch
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...ir.ops import OPS, Kind
from ...ir.support.errors import GraphError
from ...ir.support.reachable import reachable
from ..analysis.graph_info import undone_on_error
from ..analysis.traversal import operands, source_of, stored_matrix
from ..arguments import as_int, as_list, as_real, need
from ..graph import Graph
from ..initializers import uniform
from ..provenance import Adapter, provenance_of
from ..recorder import current, current_operands, operator
from ..tensor import Tensor

_ROLES = ".lora_A.weight", ".lora_B.weight"
_NAMES_SHOWN = 12


class Settings(NamedTuple):
    rank: int
    alpha: float
    dropout: float


class _Use(NamedTuple):
    """A product with a weight on its right, or a look-up of the weight's rows."""

    node: Tensor
    transposed: bool


def lora(
    g: Graph,
    targets: str | Sequence[str],
    rank: int,
    alpha: float,
    *,
    dropout: float = 0.0,
    train: str | Sequence[str] = (),
) -> list[str]:
    """Adds `alpha / rank * B @ A` to each weight that `targets` match, and freezes all but the adapters.

    A target is a layer's name or its last parts, as "q_proj", or a shell pattern of parameters' names.
    The weight `name.weight` gains `name.lora_A.weight`, [rank, n_in], and `name.lora_B.weight`,
    [n_out, rank], which starts as zeros. `dropout` acts on what `A` reads, in training. The layers that
    `train` names are trained whole, beside the adapters. Gives the names of the new parameters.
    """
    if not isinstance(g, Graph):
        raise GraphError(f"lora needs a Graph as its first argument, but got {type(g).__name__}")
    known = set(g._parameters)
    with undone_on_error(g):
        _lora(g, targets, rank, alpha, dropout, train)
    return [name for name in g._parameters if name not in known]


def factor_names(weight: str) -> tuple[str, str]:
    """Those of its adapter's `A` and `B`."""
    return _layer_name(weight) + _ROLES[0], _layer_name(weight) + _ROLES[1]


@operator
def _lora(g: Graph, targets: Any, rank: int, alpha: float, dropout: float, train: Any) -> None:
    settings = Settings(
        as_int(rank, "rank", 1), as_real(alpha, "alpha", 0), as_real(dropout, "dropout", 0, 1)
    )
    need(settings.alpha > 0, "a positive alpha", alpha)
    add_adapters(g, dict.fromkeys(_matching(g, targets), settings), _within(g, train))


@operator
def add_adapters(g: Graph, wanted: Mapping[str, Settings], beside: Collection[str]) -> None:
    """By the weights' exact names. Only the adapters and the parameters `beside` them stay trainable."""
    taken = {*g._inputs, *g._parameters}
    for name in sorted(wanted):
        factors = set(factor_names(name))
        if factors & taken:
            raise GraphError(f"{name!r} already has adapters, or their names are taken: {sorted(factors)}")
        taken |= factors
    uses: dict[Tensor, list[_Use]] = {x: [] for name, x in g._parameters.items() if name in wanted}
    for node in g._nodes:
        if node not in g._successors and (found := _weight_of(g, node)) and found[0] in uses:
            uses[found[0]].append(_Use(node, found[1]))
    convolved = {source_of(g, operands(g, x)[1]) for x in g._nodes if _is_convolution(x)}
    successors: dict[Tensor, Tensor] = {}
    # The only nodes that still read the weights as they are stored.
    bases = [g._node("alias", (weight,), weight._type) for weight in uses]
    for base, its_uses in zip(bases, uses.values(), strict=True):
        (weight,) = base._args
        name = weight._attrs["name"]
        provenance_of(g).adapters[name] = adapter = _described(
            name, wanted[name], its_uses, weight in convolved
        )
        successors |= _adapt(g, base, its_uses, adapter)
    for node in set(g._nodes).difference(bases):
        if successors.keys() & (args := operands(g, node)):
            g._rewired[node] = current_operands(successors, node._op, args)
    g._successors |= successors
    g._values += [successors[x] for x in g._values if x in successors and x not in uses]
    g._outputs = [current(successors, output) for output in g._outputs]
    kept = provenance_of(g).beside_adapters
    g._frozen |= {name for name in g._parameters if not name.endswith(_ROLES) and name not in kept}
    g._frozen -= set(beside) - g._updated_in_place()
    kept.update(beside)


def _layer_name(name: str) -> str:
    return name.removesuffix(".weight")


def _patterns(given: Any, what: str, least: int) -> list[str]:
    patterns = sorted(given) if isinstance(given, set | frozenset) else as_list(given)
    need(
        len(patterns) >= least and all(isinstance(each, str) for each in patterns), f"names as {what}", given
    )
    return patterns


def _within(g: Graph, layers: Any) -> set[str]:
    """The parameters of those layers, and of the layers inside them."""
    chosen: set[str] = set()
    for pattern in _patterns(layers, "train", 0):
        found = {name for name in g._parameters if f".{pattern}." in f".{name}." or _matches(name, pattern)}
        if not found:
            raise GraphError(f"no parameter matches train={pattern!r}; {_layer_kinds(g._parameters)}")
        chosen |= found
    return chosen


def _layer_kinds(names: Iterable[str]) -> str:
    kinds = list(dict.fromkeys(_layer_name(name).rpartition(".")[2] for name in names))
    return f"the graph's layers end in {kinds[:_NAMES_SHOWN]}{' and more' * (len(kinds) > _NAMES_SHOWN)}"


def _matching(g: Graph, targets: Any) -> set[str]:
    patterns, state = _patterns(targets, "targets", 1), g._updated_in_place()
    weights = [
        name
        for name, tensor in g._parameters.items()
        if len(tensor.shape) > 1 and name not in state and not name.endswith(_ROLES)
    ]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in weights if _matches(name, pattern)]
        if not found:
            raise GraphError(f"no weight of two or more axes matches {pattern!r}; {_layer_kinds(weights)}")
        chosen.update(found)
    return chosen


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


def _is_convolution(node: Tensor) -> bool:
    """Of all its channels. With groups, the factors are no convolutions of their own."""
    return node._op == "conv2d" and node._operator in ("conv1d", "conv2d") and node._attrs["groups"] == 1


def _described(name: str, settings: Settings, uses: list[_Use], convolved: bool) -> Adapter:
    if settings.dropout and not uses:
        raise GraphError(f"dropout needs a weight that a product reads, but {name!r} is read in another way")
    kinds = {"product" if use.node._op == "matmul" else "look-up" for use in uses}
    deciding = min(uses, key=lambda use: use.node._op != "matmul", default=None)
    inputs_first = deciding is not None and not deciding.transposed
    return Adapter(*settings, inputs_first, frozenset(kinds | ({"convolution"} if convolved else set())))


def _adapt(g: Graph, base: Tensor, uses: list[_Use], adapter: Adapter) -> dict[Tensor, Tensor]:
    """What stands for the weight and for each of its uses.

    Those uses go through the two thin factors, so that neither the sum nor its gradient is ever made. Any
    other, such as a convolution, reads the sum.
    """
    (weight,) = base._args
    rank, scale, inputs_first = adapter.rank, adapter.alpha / adapter.rank, adapter.inputs_first
    n_out, n_in = weight.shape[::-1] if inputs_first else (weight.shape[0], math.prod(weight.shape[1:]))
    name, bound = _layer_name(weight._attrs["name"]), n_in**-0.5
    a = g.parameter(name + _ROLES[0], [rank, n_in], uniform(-bound, bound))
    b = g.parameter(name + _ROLES[1], [n_out, rank], 0.0)
    # Their product has the weight's own layout.
    left, right = (g.transpose(a), g.transpose(b)) if inputs_first else (b, a)
    with g._precise_if(weight in reachable(g._precise, lambda node: _moved_from(g, node))):
        successors = {weight: base + g.reshape((left * scale) @ right, weight.shape)}
    for node, transposed in uses:
        with g._in_place_of(node):
            wide, down, up = map(g.transpose, (base, right, left)) if transposed else (base, left, right)
            if node._op == "matmul":
                x = operands(g, node)[0]
                whole, thin = x @ wide, g.dropout(x, adapter.dropout) @ down
            else:
                whole, thin = (g._emit("take", each, operands(g, node)[1], axis=0) for each in (wide, down))
            successors[node] = whole + (thin * scale) @ up
    return successors


def _moved_from(g: Graph, node: Tensor) -> tuple[Tensor, ...]:
    """The operands of a node in full precision, and of one that only rearranges them."""
    moves = node._op == "alias" or (node._op in OPS and OPS[node._op].kind is Kind.MOVEMENT)
    return operands(g, node) if moves or node in g._precise else ()
