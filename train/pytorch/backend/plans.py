"""The plans of a region: one for its forward pass, and one for each set of gradients that comes back."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ....frontend.analysis import graph_digest
from ....frontend.importers.pytorch.dynamo.region import Region
from ....frontend.importers.pytorch.dynamo.resizing import resized
from ....ir.device import DeviceSpec
from ....ir.plan import ExecutionPlan
from ....ir.state.precision import Precision
from ....ir.support.errors import CompileError
from ....passes.context import PassContext, disabled_passes
from ...build.compiler import compile_ir
from ...build.tuning_records import records_for_build
from ...build.user_cache import CachedPlan, context_parts

if TYPE_CHECKING:
    from ....ir.program import IRModule
    from ....passes.training.two_phases import Phases


class Plans:
    """`saved` has the bytes of each slot that the forward pass writes for the backward one alone.

    `read` has all the slots that must last from one to the other.
    """

    def __init__(self, region: Region, spec: DeviceSpec, bounds: Mapping[str, int]) -> None:
        self._region, self._spec, self._bounds = region, spec, bounds
        self._tuned = records_for_build(None, spec).tuned(str).settings
        # Logits in pieces need their gradient before the loss is whole.
        self._disabled = disabled_passes(["split_logits"])
        self._lines = graph_digest.lines(region.graph)
        self._key = self._shaping()
        notes: dict[str, Any] = {}

        def forward() -> "IRModule":
            phases = self._phases
            saved = {slot: type.nbytes for slot, type in phases.saved.items()}
            notes.update(saved=saved, read=sorted(phases.read), cut=phases.digest)
            return phases.forward()

        self.forward = self._plan("forward pass", (), forward, "fuse", notes)
        self.saved: dict[str, int] = notes["saved"]
        self.read, self._cut = set(notes["read"]), notes["cut"]

    def _shaping(self) -> object:
        """All that lowering, the passes and the cut read of the region."""
        region, survey = self._region, resized(self._region, self._bounds, self._bounds)
        return (
            sorted(self._bounds.items()),
            graph_digest.fingerprint(region.graph),
            graph_digest.details(region.graph),
            self._lines.digest,
            region.targets,
            [(number, slot, survey.inputs[number].type) for number, slot in region.sources.items()],
            [sorted(result.reaches) for result in survey.results],
            self._fleeting(),
            context_parts(self._context()),
            sorted(self._tuned.items()),
        )

    def _plan(
        self, name: str, key: object, make_ir: Callable[[], "IRModule"], after: str, notes: dict[str, Any]
    ) -> ExecutionPlan:
        context = self._context()
        cached = CachedPlan(self._spec, (self._key, name, key), self._lines.origins, context.record, notes)
        return cached.load() or cached.compile(lambda: compile_ir(make_ir, context, name, self._tuned, after))

    def _context(self) -> PassContext:
        precision, recomputes = Precision(self._region.precision), self._region.recomputes
        return PassContext(self._spec, disabled=self._disabled, precision=precision, recompute=recomputes)

    @functools.cached_property
    def _phases(self) -> "Phases":
        from ....frontend.importers.pytorch.dynamo.lowering import lower_region
        from ....passes.pipeline import run_passes
        from ....passes.training.two_phases import Phases

        return Phases(run_passes(lower_region(self._region, self._bounds), self._context()), self._fleeting())

    def _fleeting(self) -> list[str]:
        """Buffers and batches that eager PyTorch is done with. Writes such as batch norm's leave no sign."""
        region, survey = self._region, self._region.survey
        lasting = survey.saved.union(region.weights, *(result.reaches for result in survey.results))
        return [slot for number, slot in region.sources.items() if number not in lasting]

    def backward(self, absent: Collection[str], wanted: Collection[str]) -> ExecutionPlan:
        def make_ir() -> "IRModule":
            if self._phases.digest != self._cut:
                raise CompileError(
                    "the cached forward pass saves other values than this backward pass needs: "
                    "run `gradkiln cache --clear`"
                )
            return self._phases.backward(absent, wanted)

        key = self._cut, sorted(absent), sorted(wanted)
        return self._plan("backward pass", key, make_ir, "split_reductions", {})
