"""Tracing a module with `torch.export`, in both of its modes."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ....ir.support.errors import GraphError, InputError
from ...sizes import Size, named
from ..common.named_axes import check_rank, checked_axes
from ..common.refusals import UnsupportedError, first_line, refuse_unless
from .aten.advice import SPARSE
from .aten.decomposition import decompose
from .aten.sizes import all_hold, conditions, refuse_unproved, symbols_of
from .aten.table import decompositions
from .autocast import has_halves, mark_full_precision, seeming_autocast
from .comparison import outline, same_path
from .failures import cause_of, noting_own_lines, quietly
from .flat_module import FlatModule
from .hooks import hooks_refused, standing_hooks
from .kept_whole import prepare
from .marks import ops
from .private_writes import keep_idle_dropouts_as_views, writes_are_private
from .python_state import refuse_if_remembered
from .single_sizes import Axes, cut_to_one, same_results, size_groups
from .size_questions import Questions, has_its_shapes
from .skipped_work import skipping_needless_work
from .state_places import restoring
from .tensor_state import (
    refuse_if_modes_change_weights,
    refuse_if_read,
    tracing,
)

log = logging.getLogger("gradkiln.import")


class Traced(NamedTuple):
    exported: Any
    names: dict[Any, str]
    environment: Any
    outputs: list[str]
    by_name: bool
    questions: Questions
    # These three are known once it is decomposed.
    weights: Mapping[str, str] = {}
    conditions: Mapping[str, Size] = {}
    unproved: Sequence[Any] = ()

    def allows(self) -> Callable[[Mapping[str, int]], bool]:
        """The test of whether the trace holds at some named sizes. It keeps no tensor alive."""
        return functools.partial(all_hold, list(self.conditions.values()), self.unproved, self.names)


class Trace(NamedTuple):
    """`evaluation` is None where Graph's dropout and batch norm make all the difference between the modes."""

    module: Any
    examples: dict[str, Any]
    axes: Axes
    training: Traced
    evaluation: Traced | None
    # Whether `training` is the only trace, and serves evaluation alone.
    evaluating: bool = False

    @property
    def programs(self) -> list[Traced]:
        return [self.training] if self.evaluation is None else [self.training, self.evaluation]


def _exported(flat: FlatModule, examples: dict[str, Any], axes: Axes, training: bool | None) -> Traced:
    """With None for `training`, each submodule stays in the mode that it is in."""
    if training is not None:
        flat.train(training)
        for each in flat.frozen():
            each.training = False
    varying = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in examples)
    # A module that answers autocast with a half type of its own choice is read as it is without.
    for autocast in (seeming_autocast, contextlib.nullcontext):
        flat.found()["autocast"] = autocast
        with restoring(flat.module):
            exported = torch.export.export(
                flat, tuple(examples.values()), dynamic_shapes=(varying,), strict=False
            )
        if not has_halves(exported):
            break
    if not flat.found()["outputs"]:
        raise UnsupportedError("it returns no tensor")
    if hooks := flat.found()["hooks"]:
        raise UnsupportedError(hooks_refused(hooks))
    if own := sorted(flat.found()["own_gradients"]):
        raise UnsupportedError(f"a trace cannot keep the backward of {', '.join(own)}")
    refuse_if_read(exported, flat.found()["replaced"])
    names, environment = symbols_of(exported, {name: axes.get(name, {}) for name in examples})
    found = flat.found()
    program = Traced(exported, names, environment, found["outputs"], found["by_name"], found["questions"])
    if changed := flat.found()["changed"]:
        refuse_if_remembered(flat, tuple(examples.values()), changed, len(program.outputs))
    return program


def _plainly_holds(program: Traced, sizes: dict[Any, int]) -> bool:
    return program.questions.answered_alike(sizes) and has_its_shapes(program.exported, sizes)


def _with_ones_checked(
    flat: FlatModule, program: Traced, examples: dict[str, Any], axes: Axes, training: bool | None
) -> Traced:
    """With a condition against each size of 1 at which the module computes something else."""
    needs: dict[str, Any] = {}
    for ones in size_groups(axes):
        if any(f"{name} > 1" in needs for name in ones):
            continue
        single = cut_to_one(examples, axes, ones)
        sizes = {size: single[name].shape[axis] for name in axes for axis, size in axes[name].items()}
        given = {symbol: sizes[name] for symbol, name in program.names.items()}
        if _plainly_holds(program, given):
            continue
        try:
            fixed = _exported(flat, single, {}, training).exported
        except Exception as error:
            # The module has no meaning of its own there, as with batch norm in training.
            log.info("%s has no trace at %s: %s", type(flat.module).__name__, sizes, first_line(error))
            continue
        if not (
            same_path(fixed, program.exported, given, True) or same_results(fixed, program.exported, single)
        ):
            needs[" or ".join(f"{name} > 1" for name in ones)] = sum(named(name) - 1 for name in ones)
    return program._replace(conditions=needs)


def _in_core_operators(exported: Any) -> Any:
    """Call by call where that can be done, which is several times as quick as tracing the whole again."""
    if writes_are_private(exported.graph_module):
        try:
            decompose(exported.graph_module)
        except Exception as error:
            log.info("a call cannot be decomposed on its own: %s", first_line(error))
        else:
            return exported
    return exported.run_decompositions(decompositions())


def _decomposed(program: Traced) -> Traced:
    """Into PyTorch's core operators, and those that are read whole."""
    keep_idle_dropouts_as_views(program.exported.graph_module)
    weights = prepare(program.exported)
    mark_full_precision(program.exported)
    core = _in_core_operators(program.exported)
    assumed, unproved = (
        conditions(program.exported, program.environment, program.names) if program.names else ({}, [])
    )
    return program._replace(
        exported=core, weights=weights, conditions={**program.conditions, **assumed}, unproved=unproved
    )


def _for_graph(program: Traced) -> Traced:
    program = _decomposed(program)
    if program.unproved:
        refuse_unproved(program.questions.guards, program.unproved, program.environment, program.names)
    return program


def _fit_to_trace(flat: FlatModule, axes: Axes) -> dict[str, Any]:
    examples: dict[str, Any] = {}
    for name, x in flat.examples().items():
        refuse_unless(x.layout is torch.strided, SPARSE)
        # PyTorch takes an axis of size 1 to be fixed, and one tensor given twice to be one input.
        repeats = [2 if size == 1 and axis in axes.get(name, ()) else 1 for axis, size in enumerate(x.shape)]
        # The order of its axes in memory stays, since `as_strided` depends on it.
        order = list(range(x.ndim) if x.is_contiguous() or 0 in x.stride() else x.dim_order())
        repeated = x.detach().permute(order).repeat([repeats[axis] for axis in order])
        examples[name] = repeated.permute([order.index(axis) for axis in range(x.ndim)]).detach()
    return examples


def _traced(flat: FlatModule, axes: Axes) -> Trace:
    examples = _fit_to_trace(flat, axes)
    sizes = {size: flat.examples()[name].shape[axis] for name in axes for axis, size in axes[name].items()}
    refuse_if_modes_change_weights(flat.module)
    evaluation = _exported(flat, examples, axes, False)
    given = {symbol: sizes[name] for symbol, name in evaluation.names.items()}
    ones = [name for name, size in sizes.items() if size == 1]
    if ones and not _plainly_holds(evaluation, given):
        fixed = _exported(flat, {name: x.detach().clone() for name, x in flat.examples().items()}, {}, False)
        refuse_unless(
            same_path(fixed.exported, evaluation.exported, given),
            f"it takes another path where {' or '.join(ones)} is 1, as in the example: give a larger one",
        )
    training = _exported(flat, examples, axes, True)
    evaluation = _with_ones_checked(flat, evaluation, examples, axes, False)
    if outline(training.exported, True) == outline(evaluation.exported, False):
        training = training._replace(conditions=evaluation.conditions)
        return Trace(flat.module, examples, axes, _for_graph(training), None)
    training = _with_ones_checked(flat, training, examples, axes, True)
    return Trace(flat.module, examples, axes, _for_graph(training), _for_graph(evaluation))


def _axes_of(named_sizes: Any, examples: dict[str, Any]) -> Axes:
    axes = checked_axes(named_sizes)
    for name, each in axes.items():
        if name not in examples:
            raise InputError(f"named_sizes has {name!r}, but the inputs are {list(examples)}")
        check_rank(name, each, examples[name].shape)
    return axes


@contextlib.contextmanager
def _explaining(flat: FlatModule) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = cause_of(error, flat.module, flat.found().get("written", []))
        raise GraphError(f"{type(flat.module).__name__} cannot be imported: {cause}") from error


@contextlib.contextmanager
def _ready_to_trace(module: Any) -> Iterator[None]:
    with tracing(module), quietly(), skipping_needless_work():
        if hooks := list(standing_hooks(module)):
            raise GraphError(f"{type(module).__name__} cannot be imported: {hooks_refused(hooks)}")
        yield


def trace_one_mode(module: Any, example_inputs: Any, axes: Axes, evaluating: bool) -> Trace:
    """In `eval()`, or else with each submodule in the mode that it is in."""
    flat, training = FlatModule(module, example_inputs), False if evaluating else None
    with _ready_to_trace(module), _explaining(flat), noting_own_lines(), contextlib.ExitStack() as afterwards:
        if evaluating:
            refuse_if_modes_change_weights(module)
            # A `train()` of the module's own may do more than set the flags.
            for each in reversed([x for x in module.modules() if type(x).train is not torch.nn.Module.train]):
                afterwards.callback(each.train, each.training)
        examples = _fit_to_trace(flat, axes)
        program = _exported(flat, examples, axes, training)
        program = _with_ones_checked(flat, program, examples, axes, training)
        return Trace(module, examples, axes, _decomposed(program), None, evaluating)


def _has_varying_loop(found: Trace) -> bool:
    """The first result of each of these calls has a row for each trip."""
    return any(
        not is_concrete_int(node.meta["val"][0].shape[0])
        for program in found.programs
        for part in program.exported.graph_module.modules()
        for node in part.graph.nodes
        if node.target in (ops.recurrent.default, ops.enter_scan.default)
    )


def trace(module: Any, example_inputs: Any, named_sizes: Axes | None) -> Trace:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch needs a torch.nn.Module, but got a {type(module).__name__}")
    flat = FlatModule(module, example_inputs)
    axes = {} if named_sizes is None else _axes_of(named_sizes, flat.examples())
    rows = {name: x.shape[0] for name, x in flat.examples().items() if x.ndim}
    with _ready_to_trace(module):
        if named_sizes is None and rows:
            try:
                first = next(iter(rows.values()))
                batched = _traced(flat, {name: {0: "batch"} for name in rows if rows[name] == first})
                refuse_unless(not _has_varying_loop(batched), "a loop runs over its first axis")
                return batched
            except Exception as error:
                log.info("the batch size of %s stays fixed: %s", type(module).__name__, first_line(error))
        with _explaining(flat):
            return _traced(flat, axes)
