"""From a graph to the plan of one entry point. TVM and egglog are imported only when the cache misses."""

import dataclasses
import functools
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...backends import compile_launches
from ...frontend.analysis import graph_digest, graph_info, parameter_info, segments
from ...frontend.analysis.losses.loss_terms import LossTerms, label_counts, loss_terms
from ...frontend.analysis.traversal import ordered
from ...frontend.analysis.unrolled import hint_about_scan
from ...frontend.bounded.survey import NeedsExactSizes, Survey
from ...frontend.graph import Graph
from ...ir.device import DeviceSpec
from ...ir.kernel import Launch
from ...ir.plan import ExecutionPlan, KernelCode
from ...ir.state import slots
from ...ir.state.precision import Precision
from ...ir.state.ranks import RankSharing
from ...ir.state.schema import StateSchema
from ...ir.support.collector import collector_paused
from ...ir.support.errors import DeviceError, InputError
from ...ir.support.forks import check_compiler
from ...ir.support.imports import import_compiler, uninterrupted
from ...ir.support.progress import progress_bar
from ...passes.context import PassContext, disabled_passes
from ..distributed.ranks import ALONE, Ranks
from ..engine import trace
from .bounds import Bounds
from .cache import PlanCache
from .plan_file import key_of
from .report import OptimizeReport, fill_report
from .tuning_records import Records
from .user_cache import open_cache
from .variants import apply_variant

if TYPE_CHECKING:
    from ...ir.program import IRModule
    from ..metrics.meter import Meter

log = logging.getLogger("gradkiln")

STEP, BACKWARD, RUN = "step", "backward", "run"
# An update alone, from gradients that are slots.
APPLY = "apply"
_TRACED_RULE = "optimizer rule"


class Entry(NamedTuple):
    """One way into a graph: STEP, BACKWARD or RUN, the outputs that it stores, and the named sizes.

    A `meter` has it add to the accumulators of its metrics. `samples` is the size of the batch.
    The plan is built for the `bounds` of the names that have one, and serves any sizes up to those.
    """

    kind: str
    outputs: tuple[int, ...]
    sizes: tuple[tuple[str, int], ...] = ()
    meter: "Meter | None" = None
    samples: int = 1
    bounds: tuple[tuple[str, int], ...] = ()
    samples_vary: bool = False

    @property
    def built(self) -> dict[str, int]:
        """The sizes that the plan is built for."""
        return dict(self.sizes) | dict(self.bounds)


class Compiler:
    """`loss` is an output's index, or None for a graph that is not trained."""

    def __init__(
        self,
        graph: Graph,
        spec: DeviceSpec,
        loss: int | None,
        precision: Precision,
        path: Path | None = None,
        records: Records | None = None,
        recompute: int | None = None,
        ranks: Ranks = ALONE,
        reduction: str | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        self.bounds = Bounds(graph, spec=spec) if bounds is None else bounds
        self._surveys: dict[tuple[Any, ...], Survey | None] = {}
        self._hints: set[str] = set()
        self.graph, self.spec, self.loss, self.precision = graph, spec, loss, precision
        # Whether its plans leave all state alone once they have met a fault.
        self.guarded = True
        # Whether accumulated batches count alike.
        self.even_batches = False
        self.reduction = reduction
        self._joined: dict[tuple[Any, ...], LossTerms] = {}
        self.report = OptimizeReport(f"{spec.backend} ({spec.name})")
        self._disabled, self.records = disabled_passes(), records or Records(spec)
        self._recompute, self._segments = recompute, recompute and segments.digest(graph, recompute)
        common = {"precision": precision.name, "disabled passes": ", ".join(self._disabled) or "none"}
        self.cache = PlanCache(graph, spec, common, path, ranks)

    def bounded(self, entry: Entry, batch_names: Collection[str | None]) -> Entry:
        """With the bounds that serve its sizes, if the graph can take those at run time."""
        bounds = self.bounds.of(dict(entry.sizes))
        found = entry._replace(
            bounds=tuple(sorted(bounds.items())), samples_vary=not bounds.keys().isdisjoint(batch_names)
        )
        survey = self._survey(found) if bounds else None
        if survey and survey.serves(dict(entry.sizes)):
            return found
        if survey and (why := survey.outgrown(dict(entry.sizes))):
            self._note_exact(why)
        return entry

    def _note_exact(self, why: str) -> None:
        if why not in self.report.exact_sizes:
            self.report.exact_sizes.append(why)
            log.info("each set of sizes gets a plan of its own: %s", why)

    def _survey(self, entry: Entry) -> Survey | None:
        training, tensors = entry.kind != RUN, graph_info.output_tensors(self.graph)
        key = training, entry.outputs, entry.meter and entry.meter.key, entry.bounds, *entry.built.items()
        if key not in self._surveys:
            chosen = *entry.outputs, *[self.loss] * training
            roots = [tensors[index] for index in chosen if index is not None]
            try:
                survey = Survey(self.graph, roots, training, entry.built, dict(entry.bounds))
                if entry.meter:
                    entry.meter.check_rows(survey)
                self._surveys[key] = survey
            except NeedsExactSizes as why:
                self._surveys[key] = None
                self._note_exact(str(why))
        return self._surveys[key]

    def lower(self, entry: Entry, schema: StateSchema) -> "IRModule":
        from ...frontend.lowering import lower

        if entry.kind == APPLY:
            return _given_gradients(schema)
        if (hint := hint_about_scan(self.graph)) and hint not in self._hints:
            self._hints.add(hint)
            log.warning("%s", hint)
        extend = functools.partial(entry.meter.extend, entry) if entry.meter else None
        terms = self.joined_terms(entry.kind, schema)
        if terms is None and self.loss is not None and (entry.kind != RUN or entry.meter):
            loss = graph_info.output_tensors(self.graph)[self.loss]
            terms = label_counts(self.graph, loss, set(schema.trained), entry.kind != RUN)
        lowered = functools.partial(
            lower,
            self.graph,
            sizes=entry.built,
            outputs=entry.outputs,
            extend=extend,
            terms=terms,
            bounded=dict(entry.bounds),
        )
        if entry.kind == RUN:
            return lowered(training=False)
        return lowered(
            training=True,
            loss=self.loss,
            wrt=schema.trained,
            recompute=self._recompute,
            among_ranks=schema.ranks > 1,
        )

    def _reduction(self, schema: StateSchema) -> str | None:
        given = schema.update.reduction if schema.update else None
        if given and self.reduction and given != self.reduction:
            raise InputError(f"the build has reduction={self.reduction!r}, but the optimizer has {given!r}")
        return given or self.reduction

    def joined_terms(self, kind: str, schema: StateSchema) -> LossTerms | None:
        """The marks on a loss whose batch is one of several. Raises where they cannot be proved."""
        accumulates = (
            kind == STEP and bool(schema.update and schema.update.accumulate) and not self.even_batches
        )
        if self.loss is None or kind not in (STEP, BACKWARD) or not (accumulates or schema.ranks > 1):
            return None
        key = accumulates, self._reduction(schema)
        if key not in self._joined:
            loss = graph_info.output_tensors(self.graph)[self.loss]
            self._joined[key] = loss_terms(self.graph, loss, set(schema.trained), *key)
        return self._joined[key]

    def context(self) -> PassContext:
        return PassContext(self.spec, disabled=self._disabled, precision=self.precision)

    def describe(self, entry: Entry, schema: StateSchema) -> tuple[dict[str, Any], PassContext]:
        """The named parts that tell an entry point from the graph's others, and its passes' context."""
        parts: dict[str, Any] = {
            "entry point": entry.kind,
            "outputs": entry.outputs,
            "sizes": entry.built,
        }
        if entry.bounds:
            parts["run-time sizes"] = list(dict(entry.bounds))
        samples = None if entry.samples_vary else entry.samples
        context = self.context()
        context.guarded, context.even = self.guarded, self.even_batches
        if self.even_batches:
            parts["even batches"] = True
        if self.precision != Precision():
            parts |= {"precision": self.precision.name, "loss scaling": self.precision.scaled}
        if entry.kind != RUN:
            parts |= {"loss": self.loss, "trained parameters": schema.trained}
        if entry.kind in (STEP, BACKWARD) and self._segments:
            parts["recomputed segments"], context.recompute = self._segments, True
        if entry.meter and entry.meter.key:
            parts["metrics"] = entry.meter.key
        if entry.kind in (STEP, APPLY) and schema.update and self.loss is not None:
            context.update, context.samples = schema.update, samples
            context.loss = slots.output(self.loss) if entry.kind == STEP else None
            terms = {**schema.update.terms, **schema.update.flags}
            parts |= {f"optimizer {name}": value for name, value in terms.items()}
            parts[_TRACED_RULE] = schema.update.digest
        # Not in lowering alone: a cached plan may be of a graph that differs only in the proof.
        if self.joined_terms(entry.kind, schema) and (reduction := self._reduction(schema)):
            parts["reduction"] = reduction
        if (
            schema.ranks > 1
            and self.loss is not None
            and (entry.kind in (STEP, BACKWARD) or (context.update and schema.sharded))
        ):
            context.sharing, context.samples = self._sharing(schema, entry.kind), samples
            context.loss = None if entry.kind == APPLY else slots.output(self.loss)
            parts |= {"ranks": schema.ranks, "sharded": context.sharing.sharded}
        # A plan that updates nothing touches no optimizer state, so it serves under any optimizer.
        parts["state layout"] = (schema if context.update else StateSchema(schema.parameters)).digest
        return parts, context

    def _sharing(self, schema: StateSchema, kind: str) -> RankSharing:
        """A key/value cache is written by the graph too, but belongs to the rank's own batch."""
        nodes = ordered(self.graph, graph_info.output_tensors(self.graph), True)
        statistics = tuple(
            name
            for by in ("batch_norm", "buffer_update")
            for name in parameter_info.written(self.graph, nodes, by)
        )
        trained = {name: schema.parameters[name] for name in schema.trained}
        return RankSharing(schema.ranks, schema.sharded and kind != BACKWARD, trained, statistics)

    def step_key(self, parts: Mapping[str, Any]) -> str:
        """An entry point's name in tuning records, which know an optimizer by its terms alone."""
        parts = {name: part for name, part in parts.items() if name != _TRACED_RULE}
        whole = key_of(graph_digest.fingerprint(self.graph, marks=False)), key_of(parts), self._disabled
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:16]

    def tuned(
        self, entry: Entry, schema: StateSchema
    ) -> tuple[dict[str, Any], PassContext, Mapping[str, str]]:
        """What `describe` gives once the tuning records are applied, and their settings for kernels."""
        parts, context = self.describe(entry, schema)
        variant, settings = self.records.tuned(lambda: self.step_key(parts))
        apply_variant(variant, context)
        return parts | {"tuned variant": variant}, context, settings

    def plan(self, entry: Entry, schema: StateSchema) -> ExecutionPlan:
        parts, context, settings = self.tuned(entry, schema)
        # Not in `describe`, whose parts are also a step's name in the tuning records that users have.
        if entry.meter and entry.meter.key:
            parts["kinds of metrics"] = entry.meter.kinds
        if entry.kind == RUN and entry.meter:
            parts |= {"loss": self.loss, "trained parameters": schema.trained}
        if context.recompute:
            parts["layers in a segment"] = self._recompute
        make_ir = functools.partial(self.lower, entry, schema)
        compile = functools.partial(compile_ir, make_ir, context, entry.kind, settings)
        plan = self.cache.get(parts, context, compile, settings)
        is_main = entry.kind == (RUN if self.loss is None else STEP)
        if is_main and context.record.seconds and not self.report.seconds:
            fill_report(self.report, context.record)
            log.info("%s", self.report)
        return plan

    def helper(
        self, name: str, parts: Mapping[str, Any], ir_module: Callable[[], "IRModule"], plain: bool = False
    ) -> ExecutionPlan:
        """The plan of a small program that is not the graph's. `parts` names all that shapes it.

        In a `plain` one no operator reads another, so there is nothing to rewrite or to fuse.
        """
        context = self.context()
        context.disabled = (
            disabled_passes([*context.disabled, "rewrite", "fuse"]) if plain else context.disabled
        )
        # It has no long chain that would gain from running alone, so all that can should share a launch.
        context.spec = dataclasses.replace(self.spec, branches=False)
        compile = functools.partial(compile_ir, ir_module, context, name)
        return self.cache.get({"entry point": name, **parts}, context, compile, of_graph=False)


def _given_gradients(schema: StateSchema) -> "IRModule":
    from ...ir.program import Builder

    b = Builder()
    named = {slots.gradient(name): schema.parameters[name] for name in schema.trained}
    return b.finish({slot: b.slot(slot, type) for slot, type in named.items()})


def compile_tuned(
    launches: Sequence[Launch],
    spec: DeviceSpec,
    settings: Mapping[str, str],
    name: str,
    tensor_cores: Counter[str] | None = None,
) -> tuple[list[bytes], list[KernelCode]]:
    keys, cache = {kernel.key for launch in launches for kernel in launch}, open_cache(spec)
    if chosen := {key: settings[key] for key in keys if settings.get(key)}:
        log.info("tuning records give the settings of %d of %d kernels", len(chosen), len(keys))
        try:
            return compile_launches(launches, spec, chosen, tensor_cores, cache)
        except DeviceError as error:
            # Kernels that each fit the device may not fit it in one launch.
            log.warning("skipping the tuning records for this %s: %s", name, error)
    return compile_launches(launches, spec, None, tensor_cores, cache)


@collector_paused()
def compile_ir(
    make_ir: Callable[[], "IRModule"],
    context: PassContext,
    name: str,
    settings: Mapping[str, str] | None = None,
    after: str = "lowering",
) -> ExecutionPlan:
    """`settings` holds those of tuned kernels. `after` is the pass that made the IRModule."""
    used: dict[str, str] = {}

    def generate(launches: Sequence[Launch]) -> tuple[list[bytes], list[KernelCode]]:
        used.update((k.key, (settings or {}).get(k.key, "")) for launch in launches for k in launch)
        tensor_cores = None if context.precision.name == "fp32" else context.record.tensor_cores
        return compile_tuned(launches, context.spec, settings or {}, name, tensor_cores)

    with progress_bar(f"Compiling {name}", None) as bar, trace.span(f"compile {name}", trace.COMPILE):
        laps, observer = trace.Laps(trace.COMPILE), context.observer

        def after_pass(done: str, ir_module: "IRModule") -> None:
            laps.end(done)
            bar.show(note=f"{done} done")
            if observer:
                observer(done, ir_module)

        bar.show(note="loading the compiler")
        check_compiler()
        import_compiler()
        with uninterrupted():
            from ...passes.pipeline import run_passes
            from ...passes.plan.planning import make_plan

        laps.end("load the compiler")
        started = time.perf_counter()
        bar.show(note="lowering")
        ir_module = make_ir()
        context.record.seconds["lower"] = time.perf_counter() - started
        after_pass(after, ir_module)
        context.observer, context.cache = after_pass, open_cache(context.spec)
        ir_module = run_passes(ir_module, context, after)
        bar.show(note="generating code")
        plan = dataclasses.replace(make_plan(ir_module, context, generate), tuning=used)
        laps.end("plan", ago=context.record.seconds["codegen"])
        laps.end("codegen")
    seconds = time.perf_counter() - started
    log.info("compiled %s in %.2f s: %d dispatches", name, seconds, len(plan.dispatches))
    return plan
