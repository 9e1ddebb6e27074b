"""What every pass is given besides its IRModule. No compiler is imported here."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..ir.device import DeviceSpec
from ..ir.state.precision import Precision
from ..ir.state.ranks import RankSharing
from ..ir.state.update_rule import UpdateRule
from ..ir.support.cache_folder import CacheFolder
from ..ir.support.errors import InputError

if TYPE_CHECKING:
    from ..ir.program import IRModule
    from .fold_weights import FoldedWeights

OPTIONAL_PASSES = (
    "layout",
    "patterns",
    "row_products",
    "low_rank",
    "remake_operands",
    "rewrite",
    "pad_rows",
    "split_logits",
    "repeat_reductions",
    "chunk_recurrences",
    "split_reductions",
    "fuse",
    "skip",
    "join",
)


def disabled_passes(names: Iterable[str] = ()) -> tuple[str, ...]:
    """`names` and those in GRADKILN_DISABLE_PASSES, checked and sorted. They belong in a plan's key."""
    listed = os.environ.get("GRADKILN_DISABLE_PASSES", "").split(",")
    asked = {name.strip() for name in (*names, *listed)} - {""}
    unknown = sorted(asked.difference(OPTIONAL_PASSES))
    if unknown:
        raise InputError(
            f"cannot switch off {', '.join(map(repr, unknown))}: "
            f"the optional passes are {', '.join(OPTIONAL_PASSES)}"
        )
    return tuple(sorted(asked))


@dataclass
class Record:
    """What the passes did, for the report.

    rules       how often each rewrite rule fired            (patterns, rewrite)
    missed      what misses a fast path, why, and where      (patterns)
    fusions     how often each kind of fusion was chosen     (fuse)
    tensor_cores   kernels by the instruction that they use  (code generation)
    large_outputs  their bytes, by slot and type             (split_logits)
    egraphs     e-nodes, by pass                             (rewrite, fuse)
    nodes       operators before and after, by pass          (the pipeline)
    seconds     by pass, then for "plan" and "codegen"       (the pipeline, planning)
    kernels_before, kernels_after   with one kernel per operator, and as fused   (the pipeline)
    dispatches, distinct_launches   after joining, and how many were compiled    (planning)
    from_cache  whether all this is of an earlier build      (the cache)
    """

    rules: Counter[str] = field(default_factory=Counter)
    missed: list[str] = field(default_factory=list)
    fusions: Counter[str] = field(default_factory=Counter)
    tensor_cores: Counter[str] = field(default_factory=Counter)
    large_outputs: dict[str, int] = field(default_factory=dict)
    egraphs: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, tuple[int, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    kernels_before: int = 0
    kernels_after: int = 0
    dispatches: int = 0
    distinct_launches: int = 0
    from_cache: bool = False


@dataclass
class PassContext:
    """spec      the device to compile for
    update    turns the gradient results into updates; with None they stay results
    loss      the result slot whose value an update also stores in the ring of recent losses
    samples   in the batch: its weight among those whose gradients are accumulated. With None a slot says
    disabled  the optional passes to skip
    observer  called with each pass's name and the IRModule that it made
    precision the type of the operands of contractions and attention, and what goes with it
    recompute whether lowering has marked segments to compute again
    guarded   whether a fault keeps the program from changing any state
    even      whether accumulated batches count alike, whatever they hold, as PyTorch's `loss / n` has them
    sharing   how ranks share the step, or None where there is one
    tile_sums whether a GPU's products may also reduce their tiles down the columns, as batch norm needs
    folded    in an export, gathers what depends only on weights
    cache     keeps what extraction solves. It changes no result
    loops     whether the program has any, which the pipeline finds out
    """

    spec: DeviceSpec
    update: UpdateRule | None = None
    loss: str | None = None
    disabled: tuple[str, ...] = field(default_factory=disabled_passes)
    observer: "Callable[[str, IRModule], None] | None" = None
    record: Record = field(default_factory=Record)
    samples: int | None = 1
    precision: Precision = field(default_factory=Precision)
    recompute: bool = False
    sharing: RankSharing | None = None
    tile_sums: bool = True
    guarded: bool = False
    even: bool = False
    folded: "FoldedWeights | None" = None
    cache: CacheFolder | None = None
    loops: bool = False

    @property
    def weighs_batches(self) -> bool:
        """Whether accumulated batches are to make the update that they would as one batch."""
        return bool(self.update and self.update.accumulate) and not self.even
