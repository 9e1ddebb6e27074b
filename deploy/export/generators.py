"""From a Generator to a module: a plan for each of its stages, on one copy of the weights."""

from ...frontend.generation import state
from ...frontend.generation.sampling import CHOOSERS
from ...frontend.importers.torch_names import names_of
from ...frontend.sizes import is_int, names_in
from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan, written_slots
from ...ir.state import slots
from ...ir.support.errors import InputError
from ...train.build.bounds import Bounds, GivenBounds
from ...train.session import engine_of
from ..generate.generator import Parts
from ..generate.stages import ENCODE, Stages, one_chain
from ..module import contents as names
from ..module.contents import NO_PLAN, Contents, Port, Values, Variant, slot, with_slots
from ..module.generation import Generation, StagePlan, text_slot
from ..module.targets import target_of
from .combinations import Combination
from .signature import Signature
from .source import Source, need_compiler, weights_of
from .variants import variant_of


def build_generator(
    source: Source, parts: Parts, spec: DeviceSpec, bounds: GivenBounds
) -> tuple[Contents, Values]:
    stages, graph = parts.stages, source.graph
    encoder, kept = stages.encoder.graph, [*[ENCODE] * bool(stages.encoder.graph), *stages.layout.stages]
    sizes, exact = _encoder_sizes(stages, parts.bounds if bounds is None else stages.bounds(bounds))
    weights = weights_of(graph, [0], source.storages)
    values = source.read(weights)
    need_compiler()
    from .plans import compile_stages

    graphs = [
        (
            stages.graph(x),
            Combination({}) if x.kind in CHOOSERS else sizes,
            spec if x == ENCODE else one_chain(spec),
        )
        for x in kept
    ]
    precision, settings = (
        engine_of(parts.session).compiler.precision,
        source.records.tuned(lambda: "").settings,
    )
    *plans, folding = compile_stages(graphs, graph.parameters, spec, precision, settings)
    halves, signature = written_slots(folding), encoder and Signature(encoder, None)
    inputs = dict(zip(signature.input_names, signature.input_tensors, strict=True)) if signature else {}
    renamed = {
        **{slots.parameter(weight.name): slot(names.WEIGHT, n) for n, weight in enumerate(weights)},
        **{half: slot(names.FOLDED, n) for n, half in enumerate(halves)},
        **{slots.input(name): slot(names.INPUT, n) for n, name in enumerate(inputs)},
    }
    finished = {}
    for stage, plan in zip(kept, plans, strict=True):
        plan, faults = stages.finished(stage, plan)
        # Without the second lines, which quote the model's source.
        finished[stage] = StagePlan(with_slots(plan, renamed), tuple(x.splitlines()[0] for x in faults))
    encoding = finished.pop(ENCODE, StagePlan(NO_PLAN, ()))
    layout = stages.layout._replace(
        state=stages.layout.state | stages.encoded_bytes(sizes.sizes),
        rows={name: stages.layout.rows[name] for name in inputs},
    )
    contents = Contents(
        target=target_of(spec),
        precision=source.precision,
        inputs=tuple(
            Port(name, x.dtype, tuple(int(n) if is_int(n) else str(n) for n in x.shape), None)
            for name, x in inputs.items()
        ),
        outputs=(),
        weights=weights,
        variants=(
            _variant(signature, sizes, encoding.plan) if signature else Variant({}, (), (), (), NO_PLAN),
        ),
        batch=None,
        interactions=exact,
        folding=with_slots(folding, renamed),
        folded=tuple(type.nbytes for type in halves.values()),
        seed=0,
        draws=0,
        faults=encoding.faults,
        unused_inputs=(),
        unused_weights=(),
        torch_names=names_of(graph),
        generation=Generation(layout, finished),
    )
    return contents, values


def _encoder_sizes(stages: Stages, bounds: Bounds) -> tuple[Combination, dict[str, str]]:
    """With the reason for each size that is served at its bound alone."""
    inputs = stages.encoder.graph.inputs.values() if stages.encoder.graph else ()
    needed = sorted(names_in(tuple(x.shape for x in inputs)))
    sizes = {name: stated[-1] for name in needed if (stated := bounds.stated.get(name))}
    if missing := [name for name in needed if name not in sizes]:
        raise InputError(
            f"an export needs the most that {missing[0]!r} may be: pass bounds={{{missing[0]!r}: N}}"
        )
    survey = stages.survey(tuple(sizes.items()), tuple(sizes)) if sizes else None
    if isinstance(survey, str):
        return Combination(sizes), dict.fromkeys(sizes, survey)
    return Combination(sizes, survey), {}


def _variant(signature: Signature, sizes: Combination, plan: ExecutionPlan) -> Variant:
    """What the encoder makes stays on the device, for the stages."""
    variant = variant_of(signature, sizes, with_slots(plan, {text_slot(state.SIZES): names.SIZES}))
    return variant._replace(sizes=sizes.sizes, outputs=(), run_time=variant.run_time._replace(outputs=()))
