"""Generator: text from a language model's graph, whose plans are compiled as they are needed."""

import contextlib
import functools
import logging
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from ...frontend.analysis import graph_info, size_info
from ...frontend.generation import state
from ...frontend.generation.causality import Causality
from ...frontend.generation.model import LanguageModel
from ...frontend.generation.sampling import CHOOSERS
from ...frontend.generation.tables import longest_text
from ...frontend.graph import Graph
from ...frontend.provenance import provenance_of
from ...ir.state import slots
from ...ir.state.precision import PRECISIONS
from ...ir.support.checks import whole_number
from ...ir.support.errors import InputError
from ...train.build import options
from ...train.build.bounds import Bounds
from ...train.build.compiler import RUN, Compiler, Entry
from ...train.build.sessions import BuildOptions, TrainingOptions, build_engine
from ...train.engine.arrays import word
from ...train.engine.named_memory import InputChecker
from ...train.session import Session, engine_of, runner_of
from ..module.contents import FAULT
from ..module.generation import Stage, StagePlan, text_slot
from .base import BaseGenerator
from .choices import configured
from .stages import ENCODE, Stages, one_chain
from .text import BoundStages

log = logging.getLogger("gradkiln")

_USUAL_CAPACITY = 512
# The counts of `top_k` are float32, which holds them exactly up to here.
_MOST_EXACT = 2**24
# Each bound on an encoder's input means new plans for the decoder, so the small ones are skipped.
_LEAST_BOUND = 64
_MOST_BOUND = 8


class Parts(NamedTuple):
    """`session` holds the weights. `bounds` are those on the sizes of an encoder's inputs."""

    session: Session
    stages: Stages
    bounds: Bounds


class _Built(NamedTuple):
    """The sizes of an encoder's inputs that plans are built for, and those of them that are only bounds."""

    sizes: tuple[tuple[str, int], ...] = ()
    bounded: tuple[str, ...] = ()


class Generator(BaseGenerator):
    """Continues prompts of token ids with a causal language model: a Graph, or a Session of one.

    A Session's weights are shared, so the text follows its training, and its precision is the default.
    A prompt and its continuation may be `capacity` tokens long: by default 512, or as many as the model has
    positions for. `batch` prompts run together. `generation_config` replaces the model's own. The other
    keywords are those of `build_inference_session`; `bounds` are for an encoder's inputs. Calls from several
    threads take turns.
    """

    def __init__(
        self,
        model: Graph | Session,
        *,
        capacity: int | None = None,
        batch: int = 1,
        generation_config: Any = None,
        **keywords: Unpack[BuildOptions],
    ) -> None:
        if isinstance(model, Session):
            if keywords.get("share") not in (None, model):
                raise InputError("a Generator made from a Session shares that one, so it takes no share=")
            engine = engine_of(model)
            keywords = {"precision": engine.state.schema.precision.name, **keywords, "share": model}
            model = engine.graph
        language = LanguageModel(options.check_graph(model))
        stages = _stages(language, capacity, batch, generation_config, keywords.get("precision", "fp32"))
        bounds = stages.bounds(keywords.get("bounds"))
        engine = build_engine(
            language.alone(), TrainingOptions(**keywords) | {"bounds": None}, training=False
        )
        super().__init__(stages.layout, keywords.get("seed", 0))
        self._parts = Parts(Session(engine, keywords.get("share")), stages, bounds)
        self._memory = {text_slot(name): engine.device.allocate(n) for name, n in stages.layout.state.items()}
        self._memory[FAULT] = engine.device.allocate(4)
        self._bound: OrderedDict[_Built, BoundStages] = OrderedDict()
        self._compilers: dict[Stage, Compiler] = {}

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with runner_of(self._parts.session).lock:
            if not self._memory:
                raise InputError("this Generator is closed")
            engine = engine_of(self._parts.session)
            engine.check_faults()
            engine.state.check_set(engine.state.parameters)
            engine.half_copies.refresh()
            yield

    def _encoded(self, inputs: dict[str, np.ndarray]) -> BoundStages:
        device, graph = engine_of(self._parts.session).device, self._parts.stages.encoder.graph
        device.write(self._memory[FAULT], word(0))
        if graph is None:
            return self._bound_for(_Built())
        checker = InputChecker(graph, lambda name, type: type)
        checked = checker.check(inputs)
        sizes = checker.sizes({name: each.type for name, each in checked.items()})
        checker.recheck(sizes.items(), {}, checked)
        built = self._built_for(sizes)
        bound = self._bound_for(built)
        for name, each in checked.items():
            device.write(bound.memory[slots.input(name)], each.words.reshape(-1))
        bound.write(state.SIZES, [sizes[name] for name in built.bounded] or 0)
        bound.run((ENCODE,))
        bound.check_faults(ENCODE)
        return bound

    def _built_for(self, sizes: Mapping[str, int]) -> _Built:
        _, stages, given = self._parts
        bounds = {x: n if given.stated[x] else max(n, _LEAST_BOUND) for x, n in given.of(sizes).items()}
        built = _Built(tuple(sorted((dict(sizes) | bounds).items())), tuple(sorted(bounds)))
        survey = stages.survey(*built) if bounds else None
        if isinstance(survey, str):
            log.info("each set of sizes gets plans of its own: %s", survey)
        elif survey and survey.serves(sizes):
            return built
        return _Built(tuple(sorted(sizes.items())))

    def _bound_for(self, built: _Built) -> BoundStages:
        if built not in self._bound:
            engine, stages, sizes = engine_of(self._parts.session), self._parts.stages, dict(built.sizes)
            own = {}
            if graph := stages.encoder.graph:
                own = {text_slot(name): n for name, n in stages.encoded_bytes(sizes).items()}
                own |= {
                    slots.input(name): size_info.tensor_type(x, sizes).nbytes
                    for name, x in graph.inputs.items()
                }
            memory = (
                engine.state.memory | self._memory | {x: engine.device.allocate(n) for x, n in own.items()}
            )
            plan_of = functools.partial(_compiled, self._parts, self._compilers, built)
            self._bound[built] = BoundStages(engine.device, memory, plan_of)
            if len(self._bound) > _MOST_BOUND:
                self._bound.popitem(last=False)
        self._bound.move_to_end(built)
        return self._bound[built]

    def close(self) -> None:
        with runner_of(self._parts.session).lock:
            self._parts.session.close()
            self._memory, self._bound, self._text = {}, OrderedDict(), None


def parts_of(generator: Generator) -> Parts:
    return generator._parts


def _compiled(parts: Parts, compilers: dict[Stage, Compiler], built: _Built, stage: Stage) -> StagePlan:
    engine, graph = engine_of(parts.session), parts.stages.graph(stage)
    if stage not in compilers:
        own = engine.compiler
        spec = own.spec if stage == ENCODE else one_chain(own.spec)
        compilers[stage] = Compiler(graph, spec, None, own.precision, records=own.records)
        # Each text starts afresh, so nothing that a faulty step leaves in the caches is ever read.
        compilers[stage].guarded = False
    sizes, bounded = _Built() if stage.kind in CHOOSERS else built
    outputs = tuple(range(len(graph_info.output_tensors(graph))))
    entry = Entry(RUN, outputs, sizes, bounds=tuple(each for each in sizes if each[0] in bounded))
    return parts.stages.finished(stage, compilers[stage].plan(entry, engine.state.schema))


def _stages(model: LanguageModel, capacity: int | None, batch: int, config: Any, precision: Any) -> Stages:
    causality, batch = Causality(model), whole_number(batch, "batch", 1)
    if isinstance(model.batch, int) and model.batch != batch:
        raise InputError(f"the graph's batch size is fixed, so batch must be {model.batch}, not {batch}")
    wanted = _USUAL_CAPACITY if capacity is None else whole_number(capacity, "capacity", 2)
    if max(wanted, model.vocabulary) > _MOST_EXACT:
        raise InputError(
            f"capacity and vocabulary may be up to {_MOST_EXACT}, but are {wanted} and {model.vocabulary}"
        )
    most, why = longest_text(causality, batch, wanted)
    if capacity is not None and most < capacity:
        raise InputError(
            f"the model has {most} positions, so capacity cannot be {capacity}: past those, {why}"
        )
    dtype = PRECISIONS[options.check_precision(precision)].dtype
    followed = provenance_of(model.graph).generation if config is None else config
    return Stages(causality, batch, most, dtype, configured(followed, model.vocabulary, config is not None))
