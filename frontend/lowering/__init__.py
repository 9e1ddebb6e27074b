"""From a Graph to an IRModule, for one mode and one set of named sizes."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from ...ir.counts import labelled
from ...ir.program import Builder, IRModule, Value
from ...ir.state import slots
from ...ir.state.ranks import LABELS
from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ..analysis import graph_info
from ..analysis.losses.loss_terms import LossTerms
from ..bounded.rules import Rules
from ..bounded.survey import Survey
from ..graph import Graph
from ..tensor import Tensor
from .nodes import Lowering, true_size


def lower(
    graph: Graph,
    *,
    sizes: Mapping[str, int],
    training: bool,
    outputs: Sequence[int],
    loss: int | None = None,
    wrt: Sequence[str] = (),
    extend: Callable[..., dict[str, Value]] | None = None,
    recompute: int | None = None,
    terms: LossTerms | None = None,
    among_ranks: bool = False,
    bounded: Collection[str] = (),
    differentiated: Sequence[Tensor] = (),
) -> IRModule:
    """The IRModule that computes `outputs`, and the gradient of output `loss` for each parameter in `wrt`.

    Its results also hold new running statistics and caches, the draw counter and the fault code, where the
    graph has them. It may hold markers even with no `wrt`, so autodiff must run on it. `extend` makes
    further results from the Builder, the value of any output, one that is zero if the batch has no labels,
    and the value of any size that is known only at run time.
    `terms` are the marks on the loss. `recompute` marks the edges of segments of so many layers.

    The sizes of the names in `bounded` are only bounds: the program reads the true ones from a slot. Its
    inputs and outputs then hold their true elements first, with nothing between them. It must then be told
    of any other tensors that the caller will have `differentiated`.
    """
    tensors = graph_info.output_tensors(graph)
    roots = [tensors[index] for index in (*outputs, *([] if loss is None else [loss]))]
    b, rules = Builder(), None
    if bounded:
        trained = [graph._parameters[name] for name in wrt] + list(differentiated)
        rules = Rules(b, Survey(graph, roots, training, sizes, bounded), trained)
    lowering = Lowering(b, graph, sizes, training, terms or LossTerms(), rules)
    values = lowering.run(roots, recompute)

    def stored(index: int, x: Value) -> Value:
        b.origin = tensors[index]._origin
        return rules.packed(tensors[index], x) if rules else x

    results = {slots.output(index): stored(index, values[tensors[index]]) for index in outputs}
    if loss is not None:
        b.origin = tensors[loss]._origin
        y = lowering.marked(values[tensors[loss]], (None, 0))
        if loss in outputs:
            results[slots.output(loss)] = y
        if y.type.size != 1 or y.dtype != "float32":
            raise GradientError(
                f"the loss must be one float32 number, but is {y.type}\n  {describe(b.origin)}"
            )
        for name in wrt:
            weights = b.slot(slots.parameter(name), graph._parameters[name]._type)
            results[slots.gradient(name)] = b.emit("grad", y, weights)
    if among_ranks and graph._must_fit:
        # Ranks exchange the fault code, so each must have one, even if all fits at its own sizes.
        lowering.report(None, b.full(0, dtype="int32"))
    if extend:
        marked = [x for x in b.values if x.op == "term" and x.attrs["kind"] == LABELS]
        labels = labelled(b, marked) if marked else None
        results |= extend(
            b,
            lambda index: stored(index, lowering.integers.for_metrics(tensors[index], values)),
            labels,
            functools.partial(true_size, rules),
        )
    results |= lowering.written | lowering.rules
    lowering.loops.refuse_escapes(results.values())
    return b.finish(results)
