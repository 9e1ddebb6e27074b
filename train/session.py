"""Session: a model's state on a device, and the entry points that use it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ..ir.plan import ExecutionPlan
from ..ir.state.precision import half_copy
from ..ir.support.errors import InputError
from ..ir.support.files import PathLike, as_path
from .build.compiler import BACKWARD, RUN
from .build.options import output_index
from .build.report import MemorySummary
from .checkpoint import saving
from .data.loader import Filler
from .data.padding import repadded
from .engine.arrays import check_name, listed, real_number, stored, whole_number
from .engine.engine import Bound, Engine
from .engine.named_memory import Checked, Held, check_present
from .engine.replay import Backlog
from .engine.thread_outputs import Answers
from .metrics.meter import Meter
from .optim.optimizer import Optimizer, check_optimizer
from .optim.schedules import Schedule

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _in_turn(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(session: "Session", *args: Any, **keywords: Any) -> Any:
        with session._backlog.lock:
            return method(session, *args, **keywords)

    return cast(_Method, call)


class Session:
    """Made by the build functions. Work is queued in order; only `wait`, `run` and the reads wait for it.

    Calls from several threads take turns, on a Session and on those that share its parameters.
    """

    def __init__(self, engine: Engine, share: "Session | None" = None) -> None:
        self._open: Engine | None = engine
        self._backlog: Backlog = share._backlog if share else Backlog()
        self._token, self._answers = object(), Answers()
        if share:
            with self._backlog.lock:
                engine.relatives = share._engine().relatives
                engine.relatives.add(engine)
        # The Trainer whose configuration was applied last.
        self._configured_by: object = None
        # Whatever else keeps device memory for this Session, to be cleared when it closes.
        self._stores: weakref.WeakSet[Any] = weakref.WeakSet()
        cache = engine.compiler.cache
        self._from_cache = cache.loaded > 0 and cache.compiled == 0

    def _engine(self) -> Engine:
        """Every operation but a repeated step starts here."""
        if self._open is None:
            raise InputError("this Session is closed")
        self._backlog.flush()
        return self._open

    def _trainable(self, operation: str) -> Engine:
        engine = self._engine()
        if engine.loss is None:
            raise InputError(f"{operation} needs a training Session, but this one was built for inference")
        return engine

    @property
    def from_cache(self) -> bool:
        """Whether the build found its plans in the cache file and compiled nothing."""
        return self._from_cache

    @_in_turn
    def set_parameter(self, name: str, array: Any) -> None:
        state = self._engine().state
        check_name(name, state.parameters, "parameter")
        state.set_parameter(name, stored(array, state.parameters[name].type, f"parameter {name!r}"))

    @_in_turn
    def set_input(self, name: str, array: Any) -> None:
        """The value stays until it is replaced."""
        engine = self._engine()
        check_name(name, engine.graph.inputs, "input")
        engine.training.write(engine.checker.check({name: array}))
        engine.set_by_name.add(name)

    @_in_turn
    def set_optimizer(self, optimizer: Optimizer) -> None:
        """It stays set. Moments carry over from an optimizer of the same kind, or else start at zero."""
        engine = self._trainable("set_optimizer")
        engine.state.set_optimizer(check_optimizer(optimizer))
        engine.unbind_stale_steps()

    @_in_turn
    def set_learning_rate(self, lr: float) -> None:
        state = self._trainable("set_learning_rate").state
        assert state.optimizer
        state.set_optimizer(dataclasses.replace(state.optimizer, learning_rate=lr))

    @_in_turn
    def set_schedule(self, schedule: Schedule | None, step: int | None = None) -> None:
        """Multiplies the rate by `schedule(n)`, where n starts at `step` and counts updates.

        By default it starts at 0, or where a checkpoint that has just been loaded left off.
        """
        engine = self._trainable("set_schedule")
        state = engine.state
        resumes = step is None and state.position_loaded
        state.set_schedule(schedule, None if resumes else whole_number(0 if step is None else step, "step"))
        state.position_loaded = resumes
        engine.unbind_stale_steps()

    @_in_turn
    def set_lr_multiplier(self, prefix: str, factor: float) -> None:
        """Scales the rate of each trained parameter whose name starts with `prefix`. The latest call wins."""
        state = self._trainable("set_lr_multiplier").state
        factor = real_number(factor, "a learning-rate multiplier")
        names = [name for name in state.layout.trained if isinstance(prefix, str) and name.startswith(prefix)]
        if not names:
            raise InputError(
                f"no trained parameter starts with {prefix!r}; they are {listed(state.layout.trained)}"
            )
        for name in names:
            state.set_multiplier(name, factor)

    def step(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Queues forward, backward and update. An inference Session does the forward pass alone.

        An input that `inputs` leaves out must come from `set_input`. With none, it repeats the last ones.
        """
        backlog = self._backlog
        if inputs is None and backlog.owner is self._token:
            backlog.steps += 1
            if backlog.steps >= backlog.limit:
                backlog.submit()
            return
        with backlog.lock:
            engine = self._engine()
            self._answers.before_step(engine)
            bound = self._queue(engine, engine.main_kind, inputs)
            if self._answers.may_repeat():
                backlog.open(self._token, functools.partial(engine.launch, bound), bound.replay.most)

    @_in_turn
    def backward(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Queues forward and backward, with no update, and keeps the gradients."""
        engine = self._trainable("backward")
        self._answers.before_step(engine)
        self._queue(engine, BACKWARD, inputs)
        engine.has_gradients = True

    @_in_turn
    def _launch(self, engine: Engine, kind: str, inputs: Mapping[str, Any] | None) -> Bound:
        """For a loop, which holds no turn between its steps."""
        self._backlog.flush()
        return self._queue(engine, kind, inputs)

    def _queue(self, engine: Engine, kind: str, inputs: Mapping[str, Any] | None) -> Bound:
        given = {} if inputs is None else engine.checker.check(repadded(engine, inputs, kind != RUN))
        if given:
            types = {name: each.type for name, each in given.items()}
            if engine.set_by_name:
                types = engine.named_types() | types
        else:
            types = {name: held.type for name, held in engine.training.inputs.items()}
        remedy = "pass it with the other inputs of each step, or call set_input to keep one value"
        check_present(engine.needed(kind, engine.all_outputs), types, remedy)
        bound = engine.prepare(kind, engine.all_outputs, types, engine.training)
        engine.checker.recheck(bound.entry.sizes, engine.training.ids, given)
        engine.training.write(given)
        engine.set_by_name.difference_update(given)
        if type(inputs) is Filler:
            with engine.idling():
                engine.launch(bound)
        else:
            engine.launch(bound)
        engine.outputs = bound.outputs
        return bound

    @_in_turn
    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[int | str] | None = None
    ) -> list[np.ndarray]:
        """The chosen outputs, by index or name, in evaluation mode.

        An input that is left out takes the value that `set_input` gave it. What the next step and
        `read_output` see does not change.
        """
        engine = self._engine()
        if outputs is None:
            chosen = list(engine.all_outputs)
        else:
            asked = outputs if np.iterable(outputs) and not isinstance(outputs, str) else [outputs]
            chosen = [output_index(engine.output_names, each) for each in asked]
        given = {} if inputs is None else engine.checker.check(repadded(engine, inputs, False))
        if not chosen:
            return []
        bound = self._evaluate(engine, tuple(sorted(set(chosen))), given)
        return engine.read_all([bound.outputs[index] for index in chosen])

    @_in_turn
    def _evaluate(
        self,
        engine: Engine,
        outputs: tuple[int, ...],
        given: Mapping[str, Checked],
        meter: Meter | None = None,
    ) -> Bound:
        self._backlog.flush()
        needed = engine.needed(RUN, outputs, meter)
        kept = {
            name: engine.training.inputs[name]
            for name in engine.set_by_name.intersection(needed) - set(given)
        }
        types = {name: each.type for source in (kept, given) for name, each in source.items()}
        check_present(needed, types, "pass it to run, or choose outputs= that do not need it")
        bound = engine.prepare(RUN, outputs, types, engine.evaluation, meter)
        ids = {name: words for name, words in engine.training.ids.items() if name in kept}
        engine.checker.recheck(bound.entry.sizes, ids, given)
        engine.evaluation.write({name: given[name] for name in needed if name in given})
        for name, (type, memory) in kept.items():
            engine.device.copy(engine.evaluation.hold(name, type), memory)
        engine.launch(bound)
        return bound

    @contextlib.contextmanager
    def use_ema(self) -> Iterator["Session"]:
        """Inside, each trained parameter holds its moving average, here and in Sessions that share it."""
        state = self._trainable("use_ema").state
        if state.ema_decay is None:
            raise InputError("use_ema needs a Session that was built with ema_decay=")
        sizes = {state.parameters[name].type.nbytes for name in state.layout.trained}
        with self._backlog.lock:
            self._backlog.flush()
            state.check_not_averaged(state.layout.trained, "average")
            state.start_averages()
            spares = {nbytes: state.device.allocate(nbytes) for nbytes in sizes}
            state.swap_averages(spares)
        try:
            yield self
        finally:
            with self._backlog.lock:
                self._backlog.flush()
                state.swap_averages(spares)

    @_in_turn
    def wait(self) -> None:
        engine = self._engine()
        engine.device.wait()
        engine.check_faults()

    @_in_turn
    def read_loss(self) -> float:
        """The loss of the last step or backward pass, from before its update."""
        loss = self.read_output(self._engine().loss or 0)
        if loss.size != 1:
            raise InputError(f"the first output has {loss.size} elements, so it is no loss: use read_output")
        return float(loss.item())

    @_in_turn
    def read_output(self, index: int | str = 0) -> np.ndarray:
        """An output, by index or name, of the last step or backward pass."""
        engine = self._engine()
        position = output_index(engine.output_names, index)
        if not engine.outputs:
            raise InputError("there is no output to read before the first step (run returns its own)")
        return self._answers.read(engine, position)

    @_in_turn
    def read_param(self, name: str) -> np.ndarray:
        engine = self._engine()
        check_name(name, engine.state.parameters, "parameter")
        engine.state.check_set([name])
        parameter = engine.state.parameters[name]
        return engine.read(Held(parameter.type, parameter.memory))

    @_in_turn
    def read_param_grad(self, name: str) -> np.ndarray:
        """The gradient from the last `backward`."""
        engine = self._trainable("read_param_grad")
        check_name(name, engine.state.parameters, "parameter")
        if name not in engine.state.layout.trained and name not in engine.unreached:
            raise InputError(f"parameter {name!r} is not trained by this Session, so it has no gradient")
        if not engine.has_gradients:
            raise InputError("no gradients are kept: call backward (step consumes them inside its kernels)")
        type = engine.state.parameters[name].type
        if name in engine.unreached:
            return np.zeros(type.shape, type.dtype)
        return engine.read(Held(type, engine.gradients[name]))

    def param_names(self) -> list[str]:
        return list(self._engine().state.parameters)

    @_in_turn
    def plan(self) -> ExecutionPlan:
        """The plan of `step`, for the optimizer and the named sizes now set."""
        engine = self._engine()
        kind, outputs, types = engine.main_kind, engine.all_outputs, engine.known_types()
        check_present(engine.needed(kind, outputs), types, "its named sizes decide the plan, so set it first")
        return engine.compiler.plan(engine.entry(kind, outputs, types), engine.state.layout)

    @_in_turn
    def memory_summary(self) -> MemorySummary:
        """What the Session holds once the next step is bound, if that step's sizes are known."""
        engine = self._engine()
        engine.bind_main()
        state = engine.state
        ports = [item for each in (engine.training, engine.evaluation) for item in each.memories.items()]
        inputs = sum(memory.nbytes for (slot, _), memory in ports if slot.startswith("input:"))
        copies = sum(state.memory[half_copy(name)].nbytes for name in state.layout.precision.copied)
        return MemorySummary(
            parameters=sum(parameter.type.nbytes for parameter in state.parameters.values()) + copies,
            optimizer=sum(slot.type.nbytes for slot in state.layout.update_slots.values()),
            gradients=sum(memory.nbytes for memory in engine.gradients.values()),
            inputs=inputs,
            outputs=sum(memory.nbytes for _, memory in ports) - inputs,
            scratch=sum(sum(bound.plan.arenas) for bound in engine.bound.values()),
        )

    @_in_turn
    def save_checkpoint(self, path: PathLike) -> None:
        """Writes the parameters and the optimizer's state as safetensors, all at once or not at all."""
        engine = self._engine()
        engine.check_faults()
        saving.save(engine, as_path(path))

    @_in_turn
    def load_checkpoint(self, path: PathLike) -> None:
        """Restores what `save_checkpoint` wrote. A file that does not fit changes nothing."""
        saving.load(self._engine(), as_path(path))

    @_in_turn
    def close(self) -> None:
        """Frees the device memory, except parameters that another Session shares."""
        if self._open is not None:
            try:
                engine = self._engine()
                engine.device.wait()
                # The parameters live on, so their users must learn of steps that changed nothing.
                if engine.state.is_shared and engine.loss is not None:
                    engine.check_faults()
            finally:
                self._open = None
                for store in self._stores:
                    store.clear()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
