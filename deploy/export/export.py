"""From a model to a module."""

import functools
from collections.abc import Sequence
from pathlib import Path

from ...frontend.analysis import fault_info
from ...frontend.importers.torch_names import names_of
from ...ir.device import DeviceSpec
from ...ir.state import slots
from ...ir.state.precision import Precision
from ...ir.support.checks import check_name
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ...train.build.bounds import GivenBounds
from ...train.build.tuning_records import Records
from ...train.checkpoint.finite import broken_among, check_replaceable
from ...train.engine.arrays import read_word
from ...train.session import Session, engine_of, runner_of
from ..generate.generator import Generator, Parts, parts_of
from ..module import contents as names
from ..module.archive import write_module
from ..module.contents import Contents, Values, Weight, slot, values_of, with_slots
from ..module.targets import target_of, target_spec
from .combinations import Combinations, Sizes
from .generators import build_generator
from .signature import Signature
from .source import Source, need_compiler, weights_of
from .variants import variant_of

FORMATS = ("module", "so")


def export(
    session: Session | Generator,
    path: PathLike,
    outputs: Sequence[int | str] | None = None,
    sizes: Sizes | None = None,
    *,
    bounds: GivenBounds = None,
    target: str | None = None,
    format: str = "module",
) -> None:
    """Writes what `session.run(..., outputs)` computes, with the present weights, as a module for `load`.

    sizes   the values of each named size to build for, such as {"batch": [1, 32]}
    bounds  the most that a named size may be, such as {"seq": [128, 512]}; the Session's by default
    target  the Session's device by default; "cuda:sm_89" and "cpu:x86-64-v3" need not be present
    format  "module", or "so" for a shared library with a C header beside it

    A Generator becomes a module for `load_generator`. It takes no outputs or sizes, and `bounds` are those
    on its encoder's inputs.
    """
    parts = None
    if isinstance(session, Generator):
        if outputs is not None or sizes is not None:
            raise InputError(
                "a Generator is exported at its own capacity and batch: give no outputs or sizes"
            )
        parts = parts_of(session)
        session = parts.session
    if not isinstance(session, Session):
        raise InputError(f"export takes a Session or a Generator, but got {type(session).__name__}")
    # The weights are read one by one as they are written, so no other thread may step meanwhile.
    with runner_of(session).lock:
        engine = engine_of(session)
        engine.check_faults()
        state, spec = engine.state, engine.device.spec if target is None else target_spec(target)

        def read(weights: Sequence[Weight]) -> Values:
            state.check_set(weight.name for weight in weights)
            return values_of(weights, lambda name: state.parameters[name].read(state.device))

        source = Source(
            engine.graph,
            engine.compiler.precision.name,
            read,
            Records(spec, engine.compiler.records.path),
            seed=int(state.read(slots.SEED)),
            draws=read_word(state.device, state.evaluation_draws),
            seen=[
                *map(dict, engine.sizes_met),
                *(dict(bound.entry.sizes) for bound in engine.bound.values()),
            ],
            trained=state.schema.trained,
            bounds=engine.compiler.bounds,
            storages=dict(engine.compiler.precision.stored),
        )
        write(source, as_path(path), outputs, sizes, spec, format, bounds, parts)


def write(
    source: Source,
    path: Path,
    outputs: Sequence[int | str] | None,
    sizes: Sizes | None,
    spec: DeviceSpec,
    format: str,
    bounds: GivenBounds = None,
    generator: Parts | None = None,
) -> Contents:
    """All that can be refused without compiling is refused first."""
    # Not at the top, where every process that only loads a module would wait for it.
    from ..c.library import check_library, write_library

    check_name(format, FORMATS, "format")
    if path.name.lower().endswith(".onnx"):
        raise InputError(f"export writes a gradkiln module, not ONNX, so it cannot be named {path}: use .gkm")
    if format == "so":
        check_library(path, spec)

    def read_checked(weights: Sequence[Weight]) -> Values:
        values = source.read(weights)
        wide = [weight.name for weight in weights if not weight.storage]
        check_replaceable(path, broken_among(source.graph, source.trained, wide, values.__getitem__))
        return values

    checked = source._replace(read=read_checked)
    contents, values = (
        build_generator(checked, generator, spec, bounds)
        if generator
        else build(checked, outputs, sizes, spec, bounds)
    )
    (write_library if format == "so" else write_module)(path, contents, values)
    return contents


def build(
    source: Source,
    outputs: Sequence[int | str] | None,
    sizes: Sizes | None,
    spec: DeviceSpec,
    bounds: GivenBounds = None,
) -> tuple[Contents, Values]:
    graph, signature = source.graph, Signature(source.graph, outputs)
    combinations = Combinations(signature, sizes, bounds, source.bounds, source.seen)
    weights = weights_of(graph, signature.chosen, source.storages)
    values = source.read(weights)

    need_compiler()
    from .plans import compile_plans

    settings = source.records.tuned(lambda: "").settings
    precision = Precision(source.precision, stored=tuple(source.storages.items()))
    plans = compile_plans(graph, signature.chosen, combinations.found, spec, precision, settings)
    renamed = {
        slots.SEED: names.SEED,
        slots.DRAWS: names.DRAWS,
        slots.FAULT: names.FAULT,
        slots.SIZES: names.SIZES,
        **{slots.input(name): slot(names.INPUT, n) for n, name in enumerate(signature.input_names)},
        **{slots.output(index): slot(names.OUTPUT, n) for n, index in enumerate(signature.chosen)},
        **{slots.parameter(weight.name): slot(names.WEIGHT, n) for n, weight in enumerate(weights)},
    }
    runs = (with_slots(plan, renamed) for plan in plans.runs)
    used = {weight.name for weight in weights}
    contents = Contents(
        target=target_of(spec),
        precision=source.precision,
        inputs=signature.inputs,
        outputs=signature.outputs,
        weights=weights,
        variants=tuple(map(functools.partial(variant_of, signature), combinations.found, runs)),
        batch=signature.batch,
        interactions=signature.interactions | combinations.exact_sizes,
        folding=with_slots(plans.folding, renamed),
        folded=plans.folded,
        seed=source.seed,
        draws=source.draws,
        # Without the second line, which quotes the model's source.
        faults=tuple(message.splitlines()[0] for message in fault_info.fault_messages(graph)),
        unused_inputs=tuple(name for name in graph.inputs if name not in signature.input_names),
        unused_weights=tuple(name for name in graph.parameters if name not in used),
        torch_names=names_of(graph),
    )
    return contents, values
