"""Session: a model's state on a device, and the entry points that use it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ..ir.plan import ExecutionPlan
from ..ir.support.checks import check_flag, check_name, listed, real_number, whole_number
from ..ir.support.errors import InputError
from ..ir.support.files import PathLike, as_path
from .build.compiler import BACKWARD
from .build.options import output_index, output_indices
from .checkpoint import saving
from .data.padding import repadded
from .engine.engine import Engine
from .engine.memory_summary import MemorySummary, memory_of
from .engine.named_memory import DeviceArray, check_present
from .engine.thread_outputs import ThreadOutputs
from .optim.optimizer import Optimizer, at_rate, check_optimizer
from .optim.schedules import Schedule
from .runner import Runner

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
        self._runner: Runner = Runner(engine, share._runner if share else None)
        self._backlog, self._token, self._outputs = self._runner.backlog, object(), ThreadOutputs()
        self._from_cache = engine.compiler.cache.served_all

    @property
    def from_cache(self) -> bool:
        """Whether the build found its plans in the cache, or in its own file, and compiled nothing."""
        return self._from_cache

    @_in_turn
    def set_parameter(self, name: str, array: Any) -> None:
        state = self._runner.engine().state
        check_name(name, state.parameters, "parameter")
        state.assign(name, array)

    @_in_turn
    def set_input(self, name: str, array: Any) -> None:
        """The value stays until it is replaced."""
        engine = self._runner.engine()
        check_name(name, engine.graph.inputs, "input")
        engine.training.write(engine.checker.check({name: array}))
        engine.set_by_name.add(name)

    @_in_turn
    def set_optimizer(self, optimizer: Optimizer) -> None:
        """It stays set. Moments carry over from an optimizer of the same kind, or else start at zero."""
        engine = self._runner.trainable("set_optimizer")
        engine.state.set_optimizer(check_optimizer(optimizer))
        engine.unbind_stale_steps()

    @_in_turn
    def set_learning_rate(self, lr: float) -> None:
        state = self._runner.trainable("set_learning_rate").state
        assert state.optimizer
        state.set_optimizer(at_rate(state.optimizer, lr))

    @_in_turn
    def set_schedule(self, schedule: Schedule | None, step: int | None = None) -> None:
        """Multiplies the rate by `schedule(n)`, where n starts at `step` and counts updates.

        By default it starts at 0, or where a checkpoint that has just been loaded left off.
        """
        engine = self._runner.trainable("set_schedule")
        state = engine.state
        resumes = step is None and state.counters.position_loaded
        state.set_schedule(schedule, None if resumes else whole_number(0 if step is None else step, "step"))
        state.counters.position_loaded = resumes
        engine.unbind_stale_steps()

    @_in_turn
    def set_lr_multiplier(self, prefix: str, factor: float) -> None:
        """Scales the rate of each trained parameter whose name starts with `prefix`. The latest call wins."""
        state = self._runner.trainable("set_lr_multiplier").state
        factor = real_number(factor, "a learning-rate multiplier")
        names = [name for name in state.schema.trained if isinstance(prefix, str) and name.startswith(prefix)]
        if not names:
            raise InputError(
                f"no trained parameter starts with {prefix!r}; they are {listed(state.schema.trained)}"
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
            engine = self._runner.engine()
            self._outputs.before_step(engine)
            bound = self._runner.queue(engine, engine.main_kind, inputs)
            if self._outputs.may_repeat():
                backlog.open(self._token, functools.partial(engine.launch, bound), bound.replay.most)

    @_in_turn
    def backward(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Queues forward and backward, with no update, and keeps the gradients."""
        engine = self._runner.trainable("backward")
        self._outputs.before_step(engine)
        self._runner.queue(engine, BACKWARD, inputs)
        engine.has_gradients = True

    @_in_turn
    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[int | str] | None = None
    ) -> list[np.ndarray]:
        """The chosen outputs, by index or name, in evaluation mode.

        An input that is left out takes the value that `set_input` gave it. What the next step and
        `read_output` see does not change.
        """
        engine = self._runner.engine()
        chosen = engine.all_outputs if outputs is None else output_indices(engine.output_names, outputs)
        given = {} if inputs is None else engine.checker.check(repadded(engine, inputs, False))
        if not chosen:
            return []
        bound = self._runner.evaluate(engine, tuple(sorted(set(chosen))), given)
        return engine.read_all([bound.outputs[index] for index in chosen])

    @contextlib.contextmanager
    def use_ema(self) -> Iterator["Session"]:
        """Inside, each trained parameter holds its moving average, here and in Sessions that share it."""
        state = self._runner.trainable("use_ema").state
        if state.ema_decay is None:
            raise InputError("use_ema needs a Session that was built with ema_decay=")
        sizes = {state.parameters[name].type.nbytes for name in state.schema.trained}
        with self._backlog.lock:
            self._backlog.flush()
            state.check_not_averaged(state.schema.trained, "average")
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
        engine = self._runner.engine()
        engine.device.wait()
        engine.check_faults()

    @_in_turn
    def read_loss(self) -> float:
        """The loss of the last step or backward pass, from before its update."""
        loss = self.read_output(self._runner.engine().loss or 0)
        if loss.size != 1:
            raise InputError(f"the first output has {loss.size} elements, so it is no loss: use read_output")
        return float(loss.item())

    @_in_turn
    def read_output(self, index: int | str = 0) -> np.ndarray:
        """An output, by index or name, of the last step or backward pass."""
        engine = self._runner.engine()
        position = output_index(engine.output_names, index)
        if not engine.outputs:
            raise InputError("there is no output to read before the first step (run returns its own)")
        return self._outputs.read(engine, position)

    @_in_turn
    def read_param(self, name: str) -> np.ndarray:
        engine = self._runner.engine()
        check_name(name, engine.state.parameters, "parameter")
        engine.state.check_set([name])
        parameter = engine.state.parameters[name]
        if parameter.storage:
            return np.asarray(parameter.read(engine.device))
        return engine.read(DeviceArray(parameter.type, parameter.memory))

    @_in_turn
    def read_param_grad(self, name: str) -> np.ndarray:
        """The gradient from the last `backward`."""
        engine = self._runner.trainable("read_param_grad")
        check_name(name, engine.state.parameters, "parameter")
        if name not in engine.state.schema.trained and name not in engine.unreached:
            raise InputError(f"parameter {name!r} is not trained by this Session, so it has no gradient")
        if not engine.has_gradients:
            raise InputError("no gradients are kept: call backward (step consumes them inside its kernels)")
        type = engine.state.parameters[name].type
        if name in engine.unreached:
            return np.zeros(type.shape, type.dtype)
        return engine.read(DeviceArray(type, engine.gradients[name]))

    def param_names(self) -> list[str]:
        return list(self._runner.engine().state.parameters)

    @_in_turn
    def plan(self) -> ExecutionPlan:
        """The plan of `step`, for the optimizer and the named sizes now set."""
        engine = self._runner.engine()
        kind, outputs, types = engine.main_kind, engine.all_outputs, engine.known_types()
        check_present(engine.needed(kind, outputs), types, "its named sizes decide the plan, so set it first")
        return engine.compiler.plan(engine.entry(kind, outputs, types), engine.state.schema)

    @_in_turn
    def memory_summary(self) -> MemorySummary:
        """What the Session holds once the next step is bound, if that step's sizes are known."""
        return memory_of(self._runner.engine())

    @_in_turn
    def save_checkpoint(self, path: PathLike, *, frozen: bool = True) -> None:
        """Writes the parameters and the optimizer's state as safetensors, all at once or not at all.

        With `frozen=False` it has only a checksum of each frozen weight, and loads only where those match.
        """
        engine = self._runner.engine()
        engine.check_faults()
        saving.save(engine, as_path(path), check_flag(frozen, "frozen"))

    @_in_turn
    def load_checkpoint(self, path: PathLike) -> None:
        """Restores what `save_checkpoint` wrote. A file that does not fit changes nothing."""
        saving.load(self._runner.engine(), as_path(path))

    @_in_turn
    def close(self) -> None:
        """Frees the device memory, except parameters that another Session shares."""
        self._runner.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def runner_of(session: Session) -> Runner:
    return session._runner


def engine_of(session: Session) -> Engine:
    """Once the steps that were waiting have been submitted."""
    return session._runner.engine()
