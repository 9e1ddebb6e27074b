"""From a captured graph to ATen operators that write to nothing, with autocast's casts spelt out."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ...common.refusals import UnsupportedError, refuse_unless
from ..aten.call import array_of
from ..aten.nodes import inputs_of, outputs_of
from ..aten.sizes import all_hold, conditions, symbols_of
from ..aten.table import decompositions
from ..failures import quietly
from ..gradient_marks import mark_gradients
from ..intercepts import intercepting
from ..kept_whole import keep_whole
from ..private_writes import keep_idle_dropouts_as_views
from ..scans import SCAN, traced
from ..skipped_work import skipping_needless_work
from .captured import CHECKPOINT, Captured
from .sizes import Naming
from .survey import Survey

aten = torch.ops.aten


class Trace(NamedTuple):
    """`writes` has the new value of each input that is changed with no gradient, by the input's number.

    `names` has that of each symbolic size, and `allows` says whether the trace holds at some of their values.
    """

    module: Any
    inputs: list[Any]
    constants: dict[Any, Any]
    results: list[Any]
    writes: dict[int, Any]
    names: Mapping[Any, str] = {}
    allows: Callable[[Mapping[str, int]], bool] = lambda _: True


@contextlib.contextmanager
def apart_from_caller() -> Iterator[None]:
    """A trace is made in the middle of the user's call, where a checkpoint would count what it saves."""
    grad_enabled, cached = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None),
            warnings.catch_warnings(),
            quietly(),
            skipping_needless_work(),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _norm_and_statistics(
    x: Any, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """With the new statistics as values, written as Graph's batch norm has them so as to share its sums."""
    results = aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    axes, count, seen = [0, *range(2, x.ndim)], x.numel() // x.shape[1], x.detach().float()
    mean = seen.mean(axes, keepdim=True)
    variance = ((seen - mean) ** 2).mean(axes, keepdim=True) * count / (count - 1)
    pairs = (means, mean), (variances, variance)
    return *results, *((old * (1 - momentum) + new.flatten() * momentum).to(old.dtype) for old, new in pairs)


def _exported(
    captured: Captured,
    inputs: Sequence[Any],
    numbers: Mapping[Any, Any],
    survey: Survey,
    naming: Naming | None,
) -> Any:
    grad_enabled, with_gradients = torch.is_grad_enabled(), bool(survey.differentiable)

    class Call(torch.nn.Module):
        def forward(self, *tensors: Any) -> list[Any]:
            with intercepting(self, tensors, {}, {}) as mode:
                given = [x.clone() if n in survey.rewritten else x for n, x in enumerate(tensors)]
                if with_gradients and not grad_enabled:
                    torch.set_grad_enabled(False)
                stand_ins: dict[Any, Any] = {torch.ops.higher_order.cond: mode.cond}
                stand_ins[SCAN] = functools.partial(traced, mode.tokens)
                if not with_gradients:
                    stand_ins[torch._C._set_grad_enabled] = lambda _: None
                values = captured.run(given, naming.traced(given, numbers) if naming else numbers, stand_ins)
                if torch.is_grad_enabled() != with_gradients:
                    torch.set_grad_enabled(with_gradients)
                results = [values[result.node] for result in survey.results]
                # A check needs a result to be part of.
                return mode.finish([*results, torch.zeros((), device="cpu")])

    examples, seen = [], set()
    for x in inputs:
        # A trace would take tensors that share memory to do so in every call.
        own = x.detach()
        if x.is_inference() or x.untyped_storage()._cdata in seen:
            own = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        examples.append(own.requires_grad_(x.requires_grad and with_gradients))
        seen.add(x.untyped_storage()._cdata)
    axes = naming.axes if naming else {}
    free = tuple(dict.fromkeys(axes.get(n, ()), torch.export.Dim.AUTO) for n in range(len(inputs)))
    with torch.set_grad_enabled(with_gradients):
        return torch.export.export(
            Call(), tuple(examples), dynamic_shapes=(free,) if axes else None, strict=False
        )


def trace(
    captured: Captured,
    inputs: Sequence[Any],
    numbers: Mapping[Any, Any],
    survey: Survey,
    naming: Naming | None,
) -> Trace:
    exported = _exported(captured, inputs, numbers, survey, naming)
    symbols, environment = symbols_of(
        exported, {n: naming.axes.get(n, {}) if naming else {} for n in range(len(inputs))}
    )
    keep_idle_dropouts_as_views(exported.graph_module)
    if survey.differentiable:
        names = zip(exported.graph_signature.user_inputs, inputs, strict=True)
        state = [
            name for n, (name, x) in enumerate(names) if not x.requires_grad and n not in survey.rewritten
        ]
        mark_gradients(exported, state)
    keep_whole(exported)
    table = decompositions()
    table[aten._native_batch_norm_legit_functional.default] = _norm_and_statistics
    with torch.no_grad():
        found = _parts(exported.run_decompositions(table))
    if not symbols:
        return found
    margins, unproved = conditions(exported, environment, symbols)
    return found._replace(
        names=symbols, allows=functools.partial(all_hold, list(margins.values()), unproved, symbols)
    )


def _parts(core: Any) -> Trace:
    found = Trace(core.graph_module, [], {}, [], {})
    for spec, node in inputs_of(core):
        if spec.kind is InputKind.USER_INPUT:
            found.inputs.append(node)
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            found.constants[node] = array_of(core.constants[spec.target])
        else:
            raise UnsupportedError("it has an effect outside its tensors, such as printing")
    numbers = {node.name: n for n, node in enumerate(found.inputs)}
    for spec, node in outputs_of(core):
        if spec.kind is OutputKind.USER_OUTPUT:
            found.results.append(node)
        else:
            refuse_unless(spec.kind is OutputKind.USER_INPUT_MUTATION, "it changes a constant")
            found.writes[numbers[spec.target]] = node
    # The reader makes a scope of each layer, and scopes are what is computed again.
    for node in core.graph.nodes:
        name = node.meta.get("custom", {}).get(CHECKPOINT)
        node.meta["nn_module_stack"] = {name: (f"module.{name}", None)} if name else {}
    return found
