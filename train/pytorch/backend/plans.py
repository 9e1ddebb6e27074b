"""The plans of a region: one for its forward pass, and one for each set of gradients that comes back."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from ....frontend.importers.pytorch.dynamo.region import Region
from ....ir.device import DeviceSpec
from ....ir.plan import ExecutionPlan
from ....ir.state.precision import Precision
from ....passes.context import PassContext, disabled_passes
from ...build.compiler import compile_ir
from ...build.tuning_records import records_for_build

if TYPE_CHECKING:
    from ....ir.program import IRModule


class Plans:
    def __init__(self, region: Region, spec: DeviceSpec) -> None:
        self._region, self._spec = region, spec
        self._tuned = records_for_build(None, spec).tuned(str).settings
        self.forward = compile_ir(self._forward, self._context(), "forward pass", self._tuned, "fuse")

    def _context(self) -> PassContext:
        # Logits in pieces need their gradient before the loss is whole.
        disabled, region = disabled_passes(["split_logits"]), self._region
        precision = Precision(region.precision)
        return PassContext(self._spec, disabled=disabled, precision=precision, recompute=region.recomputes)

    def _forward(self) -> "IRModule":
        from ....frontend.importers.pytorch.dynamo.lowering import lower_region
        from ....passes.pipeline import run_passes
        from ....passes.training.two_phases import Phases

        self.phases = Phases(run_passes(lower_region(self._region), self._context()), self._fleeting())
        return self.phases.forward()

    def _fleeting(self) -> list[str]:
        """Buffers and batches that eager PyTorch is done with. Writes such as batch norm's leave no sign."""
        region, survey = self._region, self._region.survey
        lasting = survey.saved.union(region.weights, *(result.reaches for result in survey.results))
        return [slot for number, slot in region.sources.items() if number not in lasting]

    def backward(self, absent: Collection[str], wanted: Collection[str]) -> ExecutionPlan:
        return compile_ir(
            lambda: self.phases.backward(absent, wanted),
            self._context(),
            "backward pass",
            self._tuned,
            "split_reductions",
        )
