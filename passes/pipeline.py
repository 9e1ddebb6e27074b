"""The passes in order, from a lowered graph to fused kernels."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..ir.ops import Kind
from ..ir.printer import format_program
from ..ir.program import IRModule, Program
from ..ir.support.collector import collector_paused
from ..ir.support.errors import InputError
from ..ir.verifier import Stage, verify
from .context import PassContext
from .distributed.all_reduce import all_reduce
from .fold_weights import fold_weights
from .fuse import fuse, unfused
from .loops.bodies import compile_bodies
from .loops.hoist import hoist_loops
from .patterns import patterns
from .precision.keep_halves import keep_halves
from .precision.narrow_operands import precision
from .precision.place_casts import place_casts
from .precision.round_images import round_images
from .precision.round_tf32 import round_tf32
from .precision.widen_weights import widen_weights
from .rewrite import rewrite
from .shaping.channels_last import layout
from .shaping.chunk_recurrences import chunk_recurrences
from .shaping.low_rank import low_rank
from .shaping.pack_masks import pack_masks
from .shaping.pad_rows import pad_rows
from .shaping.place_masks import place_masks
from .shaping.repeat_reductions import repeat_reductions
from .shaping.row_products import row_products
from .shaping.slice_early import slice_early
from .shaping.split_images import split_images
from .shaping.split_logits import split_logits, whole_logits
from .shaping.split_reductions import split_reductions
from .shaping.split_sorts import split_sorts
from .training.autodiff import autodiff
from .training.batch_weight import batch_weight
from .training.fault_guard import guard
from .training.pick_classes import pick_classes
from .training.recompute import recompute
from .training.remake_operands import remake_operands
from .training.update import update

Transform = Callable[[IRModule, PassContext], IRModule]


class Pass(NamedTuple):
    """`stage` is what the verifier expects afterwards. `instead` runs when the pass is switched off.

    A pass is left out of the list for a build that it does not `serve`.
    """

    name: str
    run: Transform
    stage: Stage
    instead: Transform | None = None
    serves: Callable[[PassContext], bool] = lambda _: True


def _among_ranks(context: PassContext) -> bool:
    return bool(context.sharing and context.loss)


def _has_tensor_halves(context: PassContext) -> bool:
    return context.precision.is_half and bool(context.spec.tensor_cores)


def _multiplies_halves(context: PassContext) -> bool:
    """An optimizer's rule may, in any precision."""
    in_rule = context.update is not None and context.update.has_halves
    return (context.precision.is_half or in_rule) and bool(context.spec.tensor_cores)


def _splits_images(context: PassContext) -> bool:
    return context.spec.has_blocks and "split_reductions" not in context.disabled


def _compile_bodies(ir_module: IRModule, context: PassContext) -> IRModule:
    return compile_bodies(ir_module, context, run_passes)


PASSES = (
    Pass("batch_weight", batch_weight, Stage.LOWERED, serves=lambda c: c.loss is not None),
    Pass("slice_early", slice_early, Stage.LOWERED),
    Pass("patterns", patterns, Stage.LOWERED),
    Pass("pick_classes", pick_classes, Stage.LOWERED),
    Pass("row_products", row_products, Stage.LOWERED, serves=lambda c: c.loss is None),
    Pass("low_rank", low_rank, Stage.LOWERED),
    Pass("round_images", round_images, Stage.LOWERED, serves=lambda c: c.precision.is_half),
    Pass("precision", precision, Stage.LOWERED, serves=lambda c: c.precision.is_half or c.precision.scaled),
    Pass("autodiff", autodiff, Stage.DIFFERENTIATED),
    Pass("recompute", recompute, Stage.DIFFERENTIATED, serves=lambda c: c.recompute),
    Pass("remake_operands", remake_operands, Stage.DIFFERENTIATED, serves=lambda c: not c.recompute),
    Pass("hoist_loops", hoist_loops, Stage.DIFFERENTIATED, serves=lambda c: c.loops),
    Pass("keep_halves", keep_halves, Stage.DIFFERENTIATED, serves=lambda c: c.precision.is_half),
    Pass("place_masks", place_masks, Stage.DIFFERENTIATED),
    Pass("all_reduce", all_reduce, Stage.DIFFERENTIATED, serves=_among_ranks),
    # Before the rewrite, so that the optimizer's arithmetic is simplified too.
    Pass("update", update, Stage.DIFFERENTIATED),
    Pass("guard", guard, Stage.DIFFERENTIATED, serves=lambda c: c.guarded),
    Pass("layout", layout, Stage.DIFFERENTIATED, serves=lambda c: c.spec.has_blocks),
    Pass("rewrite", rewrite, Stage.DIFFERENTIATED),
    Pass("place_casts", place_casts, Stage.DIFFERENTIATED, serves=lambda c: c.precision.is_half),
    Pass("pad_rows", pad_rows, Stage.DIFFERENTIATED, serves=_multiplies_halves),
    Pass("split_logits", split_logits, Stage.DIFFERENTIATED, instead=whole_logits),
    Pass("pack_masks", pack_masks, Stage.DIFFERENTIATED, serves=_has_tensor_halves),
    Pass("repeat_reductions", repeat_reductions, Stage.DIFFERENTIATED, serves=lambda c: c.spec.has_blocks),
    Pass("widen_weights", widen_weights, Stage.DIFFERENTIATED, serves=lambda c: bool(c.precision.stored)),
    Pass("fold_weights", fold_weights, Stage.DIFFERENTIATED, serves=lambda c: c.folded is not None),
    Pass("split_images", split_images, Stage.DIFFERENTIATED, serves=_splits_images),
    Pass("chunk_recurrences", chunk_recurrences, Stage.DIFFERENTIATED),
    Pass("split_sorts", split_sorts, Stage.DIFFERENTIATED),
    Pass("split_reductions", split_reductions, Stage.DIFFERENTIATED),
    Pass("loop_bodies", _compile_bodies, Stage.DIFFERENTIATED, serves=lambda c: c.loops),
    Pass("fuse", fuse, Stage.FUSED, instead=unfused),
    Pass("round_tf32", round_tf32, Stage.FUSED, serves=lambda c: c.precision.name == "tf32"),
)

_builds = itertools.count()


@collector_paused()
def run_passes(
    ir_module: IRModule, context: PassContext, after: str = "lowering", until: str = ""
) -> IRModule:
    """Runs those that follow the pass `after`, which made `ir_module`, up to the pass `until` or the end."""
    stage = next((step.stage for step in PASSES if step.name == after), Stage.LOWERED)
    program = verify(ir_module, stage, after)
    context.loops = any(value.op == "scan" for value in program.values)
    steps = [step for step in PASSES if step.serves(context)]
    done = ["lowering", *(step.name for step in steps)].index(after)
    steps = steps[: [step.name for step in steps].index(until) + 1] if until else steps
    record, build, count = context.record, next(_builds), _count(program)
    _dump(program, f"{build}-{done}-{after}.txt")
    for number, step in enumerate(steps[done:], done + 1):
        transform = step.instead if step.name in context.disabled else step.run
        if transform is None:
            continue
        started, before = time.perf_counter(), count
        result = transform(ir_module, context)
        if result is not ir_module or step.stage is not stage:
            program = verify(result, step.stage, step.name)
            count = _count(program)
        ir_module, stage = result, step.stage
        record.seconds[step.name] = time.perf_counter() - started
        record.nodes[step.name] = before, count
        if step.name == "update":
            record.kernels_before = record.nodes["update"][1]
        _dump(program, f"{build}-{number}-{step.name}.txt")
        if context.observer:
            context.observer(step.name, ir_module)
    record.kernels_after = count
    return ir_module


def _count(program: Program) -> int:
    """The operators that compute something, or after fusion the kernel calls."""
    uncounted = Kind.LEAF, Kind.GENERATOR, Kind.COLLECTIVE
    return sum(
        value.attrs["output"] == 0 if value.op == "fused" else value.kind not in uncounted
        for value in program.values
    )


def _dump(program: Program, name: str) -> None:
    folder = os.path.expanduser(os.environ.get("GRADKILN_DUMP_IR", ""))
    if not folder:
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(format_program(program), "utf-8", "backslashreplace")
    except OSError as error:
        raise InputError(f"GRADKILN_DUMP_IR names {folder!r}, which cannot be written: {error}") from error
