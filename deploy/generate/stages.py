"""A model's graph for each stage of generation, and the slots that their plans share."""

import dataclasses
import functools
from collections.abc import Mapping

from ...frontend.analysis import fault_info, graph_info, size_info
from ...frontend.bounded.survey import NeedsExactSizes, Survey
from ...frontend.generation import state
from ...frontend.generation.caches import plan_lengths
from ...frontend.generation.causality import Causality
from ...frontend.generation.encoder import Encoder
from ...frontend.generation.sampling import CHOOSERS, chooser_graph
from ...frontend.generation.steps import Steps
from ...frontend.graph import Graph
from ...frontend.sizes import name_of
from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan
from ...ir.state import slots
from ...ir.support.errors import InputError
from ...train.build.bounds import Bounds, GivenBounds
from ..module.contents import FAULT, slots_used, with_slots
from ..module.generation import CHUNK, PROMPT, TOKEN, Choice, Layout, Stage, StagePlan, text_slot

ENCODE = Stage("encode")


def one_chain(spec: DeviceSpec) -> DeviceSpec:
    """A step is one chain of short kernels, in which sharing a launch is quicker than branching."""
    return dataclasses.replace(spec, branches=False)


class Stages:
    """`dtype` is that of the operands of products. A model that is not causal is refused here."""

    def __init__(self, causality: Causality, batch: int, capacity: int, dtype: str, defaults: Choice) -> None:
        model, lengths = causality.model, plan_lengths(capacity)
        self.encoder = encoder = Encoder(causality, batch, capacity, dtype)
        self._steps = functools.cache(
            lambda length: Steps(causality, encoder, batch, length, capacity, dtype)
        )
        self.graph, self.survey = functools.cache(self._graph), functools.cache(self._survey)
        # A prompt's plan runs once for many tokens, so it gains less from each further length.
        stages = [Stage(PROMPT, length) for length in dict.fromkeys([*lengths[::2], capacity])]
        stages += [*(Stage(TOKEN, length) for length in lengths), *map(Stage, CHOOSERS)]
        memory = state.fixed_state(batch, capacity, model.vocabulary) | self._steps(lengths[0]).cache_bytes()
        rows = {
            name: x.shape.index(model.batch) if name_of(model.batch) and model.batch in x.shape else None
            for name, x in model.inputs.items()
        }
        self.layout = Layout(batch, capacity, model.vocabulary, tuple(stages), memory, rows, defaults)

    def _graph(self, stage: Stage) -> Graph:
        if stage == ENCODE:
            assert self.encoder.graph
            return self.encoder.graph
        if stage.kind in CHOOSERS:
            return chooser_graph(stage.kind, *self.layout[:3])
        steps = self._steps(stage.length)
        return steps.prompt_graph(CHUNK) if stage.kind == PROMPT else steps.token_graph()

    def bounds(self, given: GivenBounds) -> Bounds:
        if given is not None and self.encoder.graph is None:
            raise InputError(
                "with no encoder, a Generator takes no bounds=: its sizes are fixed by capacity= and batch="
            )
        return Bounds(self.encoder.graph or Graph(), given)

    def _survey(self, built: tuple[tuple[str, int], ...], bounded: tuple[str, ...]) -> Survey | str:
        """The encoder's, with the conditions of the steps too, or else why they need exact sizes."""
        stages = ENCODE, self.layout.stage_for(PROMPT, 1), self.layout.stage_for(TOKEN, 1)
        try:
            first, *others = (
                Survey(graph, graph_info.output_tensors(graph), False, dict(built), bounded)
                for graph in map(self.graph, stages)
            )
        except NeedsExactSizes as why:
            return str(why).splitlines()[0]
        for other in others:
            first.conditions = other.conditions | first.conditions
        return first

    def encoded_bytes(self, built: Mapping[str, int]) -> dict[str, int]:
        """The rest of the state, for an encoder's inputs of up to those sizes."""
        outputs = self.encoder.graph.outputs if self.encoder.graph else {}
        assert isinstance(outputs, dict)
        found = {name: size_info.tensor_type(x, built).nbytes for name, x in outputs.items()}
        return found | {state.SIZES: 4 * max(len(built), 1)}

    def finished(self, stage: Stage, plan: ExecutionPlan) -> StagePlan:
        """With the names that all the stages have for their slots. Those of weights and inputs stay."""
        graph, renamed = self.graph(stage), {slots.FAULT: FAULT, slots.SIZES: text_slot(state.SIZES)}
        renamed |= {slots.output(n): text_slot(str(x)) for n, x in enumerate(graph_info.output_names(graph))}
        for prefix in (slots.parameter(state.PREFIX), slots.input(state.PREFIX)):
            renamed |= {
                x: text_slot(x.removeprefix(prefix)) for x in slots_used(plan) if x.startswith(prefix)
            }
        faults = tuple(fault_info.fault_messages(graph)) if slots.FAULT in slots_used(plan) else ()
        return StagePlan(with_slots(plan, renamed), faults)
