"""The build functions."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypedDict, Unpack

from ...backends.devices import open_device
from ...backends.runtime import Memory
from ...frontend.analysis import parameter_info, size_info
from ...frontend.graph import Graph
from ...ir.state.schema import StateSchema
from ...ir.support.checks import check_name, real_number, whole_number
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ..distributed import job
from ..distributed.placement import device_for
from ..distributed.ranks import ALONE, Ranks
from ..engine import trace
from ..engine.engine import Engine
from ..engine.state import State
from ..optim.optimizer import Optimizer, check_optimizer, check_reduction
from ..session import Session, engine_of, runner_of
from . import options
from .bounds import Bounds, GivenBounds
from .compiler import STEP, Compiler
from .footprint import refusal_explained
from .initial_values import initial_values
from .report import OptimizeReport
from .stored_weights import storages_for
from .tuning_records import records_for_build


class BuildOptions(TypedDict, total=False):
    """device     "auto", "cuda", "cuda:1", "vulkan", "metal" or "cpu"; by default GRADKILN_DEVICE, or "auto"
    precision  "fp32", "tf32", "bf16" or "fp16"
    seed       of initial values and random operators; 0 by default
    share      a Session whose parameters of the same name are the same memory
    tuning     a file of tuning records, or False for none; by default the one that `tune` writes
    bounds     by the name of a size: the bounds that plans are built for, "auto" or "exact"
    """

    device: str | None
    precision: str
    seed: int
    share: Session | None
    tuning: PathLike | bool | None
    bounds: GivenBounds


class TrainingOptions(BuildOptions, total=False):
    """optimizer  SGD at 0.01 by default
    loss       the name or index of an output; the first by default
    params     patterns of the parameters to train; all trainable ones by default
    ema_decay  keeps a moving average of each trained parameter
    recompute  the layers in a segment, whose inner values are computed again for the gradients
    reduction  "mean" or "sum": what the loss is over a batch, where accumulation or ranks cannot tell
    """

    optimizer: Optimizer | None
    loss: int | str | None
    params: str | Iterable[str] | None
    ema_decay: float | None
    recompute: int | None
    reduction: str | None


def build_session(graph: Graph, **keywords: Unpack[TrainingOptions]) -> Session:
    """Compiles the training step and logs the report.

    The keywords are device, precision, seed, share, tuning, bounds, optimizer, loss, params, ema_decay,
    recompute and reduction.
    """
    return build_session_with_report(graph, **keywords)[0]


def build_session_with_report(
    graph: Graph, **keywords: Unpack[TrainingOptions]
) -> tuple[Session, OptimizeReport]:
    engine = build_engine(graph, keywords, training=True, ranks=job.current(), binds=True)
    return _session_on(engine, keywords), engine.compiler.report


def build_session_cached(graph: Graph, path: PathLike, **keywords: Unpack[TrainingOptions]) -> Session:
    """Loads the plans at `path` if they fit, and keeps there whatever the Session compiles.

    The file holds native code, so trust it as you would a program.
    """
    path = as_path(path).absolute()
    engine = build_engine(graph, keywords, training=True, path=path, ranks=job.current(), binds=True)
    return _session_on(engine, keywords)


def build_inference_session(graph: Graph, **keywords: Unpack[BuildOptions]) -> Session:
    """A Session with no gradients and no optimizer.

    The keywords are device, precision, seed, share, tuning and bounds.
    """
    engine = build_engine(graph, TrainingOptions(**keywords), training=False, ranks=job.joined(), binds=True)
    return _session_on(engine, keywords)


def _session_on(engine: Engine, keywords: BuildOptions) -> Session:
    _bind(engine)
    return Session(engine, keywords.get("share"))


def _bind(engine: Engine) -> None:
    engine.compiler.joined_terms(STEP, engine.state.schema)
    with refusal_explained(engine.state.schema, in_step=True):
        engine.bind_main()


def build_engine(
    graph: Graph,
    keywords: TrainingOptions,
    training: bool,
    path: Path | None = None,
    loss_scale: float | None = None,
    ranks: Ranks = ALONE,
    lent: Mapping[str, Memory] | None = None,
    binds: bool = False,
) -> Engine:
    """Checks the keywords and sets up the state.

    `loss_scale` is where fp16's scale starts, or the fixed scale of another precision. Without `ranks`,
    the engine is this process's alone, however that was launched. `lent` is the memory of slots that
    others may write unseen, so with it the half copies are made anew before each launch.

    `binds` says that the step will be bound next. It is then compiled here, while threads draw the weights.
    Those that lie in files are read only once it fits.
    """
    known = (TrainingOptions if training else BuildOptions).__annotations__
    for keyword in keywords:
        check_name(keyword, known, "keyword")
    graph = options.check_graph(graph)
    chosen = options.check_precision(keywords.get("precision", "fp32"))
    seed = whole_number(keywords.get("seed", 0), "seed")
    ema_decay = keywords.get("ema_decay")
    ema_decay = None if ema_decay is None else real_number(ema_decay, "ema_decay", below=1)
    recompute = keywords.get("recompute")
    recompute = None if recompute is None else whole_number(recompute, "recompute", 1)
    reduction = check_reduction(keywords.get("reduction"))
    optimizer = keywords.get("optimizer")
    optimizer = Optimizer.sgd(0.01) if optimizer is None else check_optimizer(optimizer)
    loss = options.loss_index(graph, keywords.get("loss")) if training else None
    trained, unreached = (
        ((), frozenset[str]()) if loss is None else options.trained_names(graph, loss, keywords.get("params"))
    )

    shared, name = _shared_state(keywords.get("share")), keywords.get("device")
    device = shared.device if shared and name in (None, "auto") else open_device(device_for(ranks, name))
    trace.watch(device)
    if shared and device is not shared.device:
        raise InputError(
            f"share= needs one device, but that Session is on {shared.device.spec.name}, not {name}"
        )

    storages = storages_for(graph, trained, shared)
    precision, loss_scale = options.precision_for(graph, chosen, training, loss_scale, storages)
    bounds = Bounds(graph, keywords.get("bounds"), device.spec)
    records = records_for_build(keywords.get("tuning"), device.spec)
    types = {name: size_info.tensor_type(tensor, {}) for name, tensor in graph.parameters.items()}
    team = ranks if training else ALONE
    schema = StateSchema(types, trained, precision=precision, ranks=team.size)
    lock = runner_of(share).lock if (share := keywords.get("share")) else contextlib.nullcontext()
    with lock, refusal_explained(schema):
        state = State(device, schema, seed, shared, team, lent)
        state.set_loss_scale(loss_scale)
        if training:
            state.ema_decay = ema_decay
            state.set_optimizer(optimizer)
    compiler = Compiler(
        graph, device.spec, loss, precision, path, records, recompute, ranks, reduction, bounds
    )
    engine = Engine(compiler, state, unreached) if team.size == 1 else None

    def bind_early() -> None:
        if engine and binds and not shared:
            _bind(engine)

    if parameter_info.streams(graph):
        bind_early()
    with lock:
        unset = {name: parameter.type for name, parameter in state.parameters.items() if not parameter.is_set}
        for name, words in initial_values(graph, unset, seed, storages, bind_early):
            state.set_parameter(name, words)
    if engine:
        return engine
    from ..distributed.engine import RankEngine

    return RankEngine(compiler, state, unreached)


def _shared_state(session: Session | None) -> State | None:
    if session is None:
        return None
    if not isinstance(session, Session):
        raise InputError(f"share= takes a Session, but got {type(session).__name__}")
    return engine_of(session).state
