"""A loaded module. Nothing here imports the compiler."""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ...backends.runtime import Device, Memory, bind
from ...frontend.recorder import range_problem
from ...ir.dtypes import DTYPES, is_padded
from ...ir.state.packed import words_of
from ...ir.support import dlpack
from ...ir.support.checks import check_name, listed
from ...ir.support.errors import InputError
from ...ir.support.files import PathLike, as_path
from ...ir.types import Shape
from ...train.build.options import output_indices
from ...train.engine.arrays import as_array, check_values, to_storage, word
from .archive import opened_module
from .bound import BoundPlan, bound_plan, check_fault
from .contents import DRAWS, FAULT, SEED, WEIGHT, Arrays, Contents, Port, Values, slot, slots_used, values_of
from .routes import Route, Run, find_route
from .targets import device_for
from .weights import Weights, fitted

if TYPE_CHECKING:
    from .cuda_tensors import TensorRunner

_MOST_ROUTES = 1024


def load(path: PathLike, device: str | None = None, weights: Weights | None = None) -> "Module":
    """Loads what `export` wrote. The file holds native code, so trust it as you would a program.

    `device` picks among the devices of the module's back end. `weights` replaces those in the file.
    """
    with opened_module(as_path(path)) as (contents, values):
        if contents.generation:
            raise InputError(f"{path} holds a Generator: open it with gk.load_generator")
        return placed(contents, values, path, device, weights)


def placed(
    contents: Contents, values: Values, path: PathLike, device: str | None, weights: Weights | None
) -> "Module":
    given = {} if weights is None else _fitted(weights, contents)
    named = values_of(contents.weights, lambda name: (given if name in given else values)[name])
    return Module(contents, named, device_for(contents, device, f"the module {path}"))


def _fitted(weights: Weights, contents: Contents) -> Values:
    return fitted(weights, contents.weights, contents.unused_weights, contents.torch_names)


@functools.cache
def _lock_of(device: Device) -> "threading.RLock":
    """A fork waits for it, or the child would find it held for ever.

    Later hooks run earlier, so a fork takes it before the device's own lock, as a run does.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class Module:
    """Made by `load`. Calls from several threads run one at a time on each device."""

    def __init__(self, contents: Contents, weights: Values, device: Device) -> None:
        self._contents, self._device, self._lock = contents, device, _lock_of(device)
        self._names = [str(port.name) for port in contents.inputs]
        # The dtype in which an array needs no conversion. Those that are padded to a word have none.
        plain = (None if is_padded(port.dtype) else DTYPES[port.dtype].storage for port in contents.inputs)
        self._ports = list(zip(self._names, contents.inputs, plain, strict=True))
        self._is_cuda = contents.target.backend == "cuda"
        self._tensors: TensorRunner | None = None
        self._routes: dict[tuple[Shape, ...], Route] = {}
        self._bound: dict[int, BoundPlan] = {}
        self._closed = False
        # A weight that only folding reads has no memory in between.
        kept = {SEED, DRAWS, FAULT} | contents.slots_of_runs()
        self._memory = {
            name: device.allocate(n) for name, n in contents.lasting_slots().items() if name in kept
        }
        device.write(self._memory[SEED], word(contents.seed))
        device.write(self._memory[DRAWS], word(contents.draws))
        self._install(weights)

    @property
    def inputs(self) -> dict[str, tuple[int | str, ...]]:
        """The shape of each input, with text for a size that varies."""
        return {str(port.name): port.shape for port in self._contents.inputs}

    @property
    def outputs(self) -> list[str | None]:
        """The name of each output, or None where the graph gave it none."""
        return [port.name for port in self._contents.outputs]

    def set_weights(self, weights: Weights) -> None:
        """Replaces all the weights, from {name: array} or a file. Any that do not fit change nothing."""
        values = _fitted(weights, self._contents)
        with self._lock:
            self._check_open()
            self._install(values)

    def _install(self, values: Values) -> None:
        contents, device = self._contents, self._device
        sizes, passing = contents.lasting_slots(), slots_used(contents.folding) - self._memory.keys()
        memory = self._memory | {name: device.allocate(sizes[name]) for name in passing}
        calls = bind(device, contents.folding, memory) if contents.folding.dispatches else []
        for number, weight in enumerate(contents.weights):
            if weight.name in values and slot(WEIGHT, number) in memory:
                device.write(memory[slot(WEIGHT, number)], words_of(values[weight.name]).reshape(-1))
        # The recording must outlive the work that it queues.
        fold = device.record(calls) if calls else None
        if fold:
            fold()
        device.wait()

    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Sequence[int | str] | None = None
    ) -> list[Any]:
        """All the outputs, or those chosen by name or index.

        They are NumPy arrays, unless a CUDA module is given a CUDA tensor. Then they stay on the GPU.
        """
        inputs = {} if inputs is None else inputs
        if type(inputs) is not dict or list(inputs) != self._names:
            self._check_names(inputs)
        chosen = None if outputs is None else output_indices(self.outputs, outputs)
        if self._is_cuda and (cards := _cards_of(inputs, self._names)):
            results: list[Any] = self._run_on_tensors(inputs, cards)
        else:
            arrays = []
            for name, port, plain in self._ports:
                value = inputs[name]
                ready = type(value) is np.ndarray and value.dtype is plain and value.flags.c_contiguous
                arrays.append(value if ready else _converted(value, port))
            route = self._checked_route(arrays, np.asarray)
            with self._lock:
                run = route.pieces[0][0]
                results = self._run_once(run, arrays) if route.exact else self._run_in_pieces(route, arrays)
        return results if chosen is None else [results[index] for index in chosen]

    def _run_on_tensors(self, inputs: Mapping[str, Any], cards: Mapping[str, int]) -> list[Any]:
        from .cuda_tensors import TensorRunner

        with self._lock:
            self._check_open()
            runner = self._tensors = self._tensors or TensorRunner(self._contents, cast(Any, self._device))
            arrays = [
                runner.borrow(inputs[name], port, cards[name])
                if name in cards
                else _converted(inputs[name], port)
                for name, port, _ in self._ports
            ]
            route = self._checked_route(arrays, runner.read)
            results = runner.run(route, arrays, self._plan)
            if self._bound[route.pieces[0][0].number].may_fault:
                check_fault(self._device, self._memory[FAULT], self._contents.faults)
        return results

    def _checked_route(self, arrays: Sequence[Any], on_host: Callable[[Any], np.ndarray]) -> Route:
        shapes = tuple([array.shape for array in arrays])
        route = self._routes.get(shapes) or self._route(shapes)
        for limits in route.pieces[0][0].ids:
            if problem := range_problem(on_host(arrays[limits.input]), *limits[1:]):
                raise InputError(f"input {self._names[limits.input]!r}: {problem}")
        return route

    def _check_names(self, inputs: Any) -> None:
        if not hasattr(inputs, "items"):
            raise InputError(f"inputs are given as {{name: array}}, but got {type(inputs).__name__}")
        for name in inputs:
            if name not in self._names and name not in self._contents.unused_inputs:
                check_name(name, self.inputs, "input")
        if missing := [name for name in self._names if name not in inputs]:
            raise InputError(
                f"no value for the input {listed(missing)}: pass it, or export outputs that need none"
            )

    def _route(self, shapes: tuple[Shape, ...]) -> Route:
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        route = self._routes[shapes] = find_route(self._contents, shapes)
        return route

    def _plan(self, number: int) -> BoundPlan:
        if number not in self._bound:
            self._check_open()
            self._bound[number] = bound_plan(self._device, self._contents, number, self._memory)
        return self._bound[number]

    def _run_once(self, run: Run, arrays: Arrays) -> Arrays:
        plan = self._bound.get(run.number) or self._plan(run.number)
        results = plan.run(run, arrays)
        if plan.may_fault:
            check_fault(self._device, self._memory[FAULT], self._contents.faults)
        return results

    def _run_in_pieces(self, route: Route, arrays: Arrays) -> Arrays:
        """Padding repeats the last row, which is valid wherever the real ones are."""
        contents, start = self._contents, 0
        arrays = [array.reshape(shape) for array, shape in zip(arrays, route.inputs, strict=True)]
        results = [
            np.empty(shape, port.dtype) for port, shape in zip(contents.outputs, route.outputs, strict=True)
        ]
        for run, count in route.pieces:
            for _ in range(count):
                rows = np.arange(start, start + run.rows)
                piece = [
                    array if port.batch_axis is None else array.take(rows, port.batch_axis, mode="clip")
                    for port, array in zip(contents.inputs, arrays, strict=True)
                ]
                parts = self._run_once(run, piece)
                for port, whole, part in zip(contents.outputs, results, parts, strict=True):
                    _put(whole, part, port.batch_axis, start, run.rows)
                start += run.rows
        return results

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this module is closed")

    def close(self) -> None:
        """Frees the device memory."""
        with self._lock:
            self._closed, self._bound, self._memory, self._tensors = True, {}, {}, None

    def __enter__(self) -> "Module":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def holdings_of(module: Module) -> tuple[Device, Mapping[str, Memory], "threading.RLock"]:
    """Its device, the memory that its plans share, and the lock to hold while using those."""
    return module._device, module._memory, module._lock


def _cards_of(inputs: Mapping[str, Any], names: Sequence[str]) -> dict[str, int]:
    """The number of the GPU of each input that is a CUDA tensor."""
    places = {
        name: inputs[name].__dlpack_device__() for name in names if hasattr(inputs[name], "__dlpack_device__")
    }
    return {name: card for name, (kind, card) in places.items() if kind == dlpack.CUDA}


def _converted(value: Any, port: Port) -> np.ndarray:
    what = f"input {port.name!r}"
    array = as_array(value, what)
    check_values(array, port.dtype, what)
    return to_storage(array, port.dtype)


def _put(whole: np.ndarray, part: np.ndarray, axis: int | None, start: int, rows: int) -> None:
    """Copies a run of `rows` rows to row `start` of `whole`, less any padding."""
    if axis is None:
        whole[...] = part
        return
    before, length = (slice(None),) * axis, part.shape[axis]
    target = whole[(*before, slice(start * length // rows, start * length // rows + length))]
    target[...] = part[(*before, slice(target.shape[axis]))]
