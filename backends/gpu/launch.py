"""Turns a launch into one device function. Each of its kernels gets a run of the grid's blocks."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import ir, tirx

from ...ir.device import DeviceSpec
from ...ir.dtypes import DTYPES, is_half
from ...ir.kernel import Kernel, Launch
from ...ir.plan import TensorMap
from ...ir.support.errors import DeviceError
from ...ir.types import ceil_div
from ..templates import template_for
from ..tir.evaluator import Evaluator
from ..tir.index import Index, within
from ..tir.scalar import Math
from ..tir.writer import Array, Expr, Writer, integer
from .block import THREADS, Block, QuadOperands, Settings, SingleOperands, SoloSettings

# Where buffers hold only words, how the name starts of one that is written a half at a time.
LONE_HALVES = "halves"

_SHARED_STEP = 4096
_PLAIN = ("slot", "full", "cast", "reshape", "broadcast_to", "add", "sub", "mul", "sum")


@dataclasses.dataclass(frozen=True)
class DeviceFunction:
    """`arguments` says which operand each parameter takes: one can be seen both as elements and as quads."""

    make: Callable[[], Any]
    blocks: int
    arguments: tuple[int, ...]
    shared_bytes: int
    iterations: int
    dynamic_shared_bytes: int
    threads: int
    tensor_maps: tuple[TensorMap, ...]

    @functools.cached_property
    def function(self) -> Any:
        """TVM walks the whole body to make it, which is left to the thread that compiles it."""
        return self.make()

    def shared_limit(self, spec: DeviceSpec) -> int:
        """The most that `shared_bytes` may be, beside the dynamic ones."""
        if not self.dynamic_shared_bytes:
            return spec.shared_bytes
        return min(spec.shared_bytes, spec.dynamic_shared_bytes - self.dynamic_shared_bytes)


def settings_for(launch: Launch, spec: DeviceSpec, given: Sequence[Settings | None] | None) -> list[Settings]:
    """Those given, or else the defaults. In a shared launch, one that cannot share gives way to the next."""
    chosen = []
    for kernel, settings in itertools.zip_longest(launch, given or ()):
        template = template_for(kernel, spec)
        settings = settings or template.default(kernel, spec)
        if len(launch) > 1 and isinstance(settings, SoloSettings):
            settings = next(
                each for each in template.ranked(kernel, spec) if not isinstance(each, SoloSettings)
            )
        chosen.append(settings)
    return chosen


def device_function(
    launch: Launch,
    spec: DeviceSpec,
    name: str,
    target: Any,
    math: Callable[[Writer], Math],
    preamble: Callable[[Writer, int], None] | None = None,
    choices: Sequence[Settings | None] | None = None,
) -> DeviceFunction:
    """A function for the target's code generator. `preamble(writer, blocks)` writes its first statements."""

    def written(chosen: Sequence[Settings]) -> DeviceFunction:
        return _drafted(launch, chosen, spec, math, preamble).finish(name, target)

    for chosen in _ever_smaller(launch, spec, choices):
        made = written(chosen)
        if len(launch) == 1 or made.shared_bytes <= made.shared_limit(spec):
            break
    if len(launch) > 1 and _blocks_take_turns(made, spec):
        halved = dataclasses.replace(spec, shared_bytes=spec.shared_bytes // 2 - _SHARED_STEP // 4)
        with contextlib.suppress(DeviceError):
            if all(template_for(kernel, halved) is template_for(kernel, spec) for kernel in launch):
                leaner = written(settings_for(launch, halved, choices))
                return made if _blocks_take_turns(leaner, spec) else leaner
    return made


def _blocks_take_turns(made: DeviceFunction, spec: DeviceSpec) -> bool:
    """Through Vulkan, a multiprocessor's blocks have between them the shared memory that one may have."""
    crowded = made.blocks > spec.cores and 2 * made.shared_bytes > spec.shared_bytes
    return crowded and spec.spirv and not spec.is_processor


def kernel_function(parameters: Sequence[Any], body: Any, name: str, target: Any) -> Any:
    attrs = {
        "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
        "global_symbol": name,
        "target": target,
        "tirx.is_global_func": True,
        "tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"],
    }
    return tirx.PrimFunc(parameters, body).with_attr(attrs)


def _ever_smaller(
    launch: Launch, spec: DeviceSpec, given: Sequence[Settings | None] | None
) -> Iterator[list[Settings]]:
    """Defaults that each fit in shared memory may not fit together. They are then chosen for less of it."""
    yield (last := settings_for(launch, spec, given))
    # It ends where a template has nothing so small.
    with contextlib.suppress(DeviceError):
        for room in range(spec.shared_bytes - _SHARED_STEP, 0, -_SHARED_STEP):
            chosen = settings_for(launch, dataclasses.replace(spec, shared_bytes=room), given)
            if chosen != last:
                yield (last := chosen)


def _drafted(
    launch: Launch,
    chosen: Sequence[Settings],
    spec: DeviceSpec,
    math: Callable[[Writer], Math],
    preamble: Callable[[Writer, int], None] | None,
) -> "_Draft":
    shared_sizes: dict[tuple[str, int], int] = {}
    quads = True
    while True:
        draft = _Draft(launch, chosen, spec, math, preamble, shared_sizes, quads)
        # An operand that is seen both ways is bound twice, which the device may have no room for.
        if quads and len(draft.operands) <= spec.max_operands < len(draft.parameters):
            quads = False
        elif not draft.outgrew_shared:
            return draft


def _rounds_every_function(kernel: Kernel) -> bool:
    """Whether each result is a half, or comes from halves and loads by plain arithmetic, like a sum."""
    exposed = set(kernel.outputs)
    for n, node in reversed(list(enumerate(kernel.nodes))):
        if n in exposed and not is_half(node.type.dtype):
            if node.op not in _PLAIN:
                return False
            exposed.update(node.args)
    return True


class _Draft:
    """The kernels of a launch all use the same shared arrays, whose sizes may take a second try to learn."""

    def __init__(
        self,
        launch: Launch,
        choices: Sequence[Settings],
        spec: DeviceSpec,
        math: Callable[[Writer], Math],
        preamble: Callable[[Writer, int], None] | None,
        shared_sizes: dict[tuple[str, int], int],
        quads: bool,
    ) -> None:
        self.writer, self.operands = Writer(), [type for kernel in launch for type in kernel.operands]
        self.parameters: dict[tuple[int, int], tuple[Any, Array]] = {}
        self.maps: dict[TensorMap, Any] = {}
        solo = next((each for each in choices if isinstance(each, SoloSettings)), None)
        self.threads = solo.threads if solo else THREADS
        self.shared_sizes, self.outgrew_shared = shared_sizes, False
        self.dynamic: dict[int, int] = {}
        self.shared_arrays: dict[tuple[str, int], Array] = {}
        counts = [settings.blocks(kernel) for kernel, settings in zip(launch, choices, strict=True)]
        self.blocks, self.iterations = sum(counts), 0
        self.block_var, self.thread_var = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        number = Index.variable(self.block_var, self.blocks)
        thread = Index.variable(self.thread_var, self.threads)
        begin = functools.partial(preamble, self.writer, self.blocks) if preamble else lambda: None
        if not solo:
            self._before_wait(launch, choices, counts, number, thread)
            begin()
        first_blocks = itertools.accumulate(counts, initial=0)
        first_operands = itertools.accumulate((len(kernel.operands) for kernel in launch), initial=0)
        for kernel, settings, count in zip(launch, choices, counts, strict=True):
            self.writer.serve(kernel, spec.has_int64)
            own, guard = within(number - next(first_blocks), self.writer.counted(count))
            scalar, before = math(self.writer), self.writer.iterations
            scalar.coarse = _rounds_every_function(kernel)
            first = next(first_operands)
            view = functools.partial(self._view, scalar.words_only, first)
            access = QuadOperands if quads else SingleOperands
            evaluator = Evaluator(kernel, access(self.writer, scalar, kernel, view))
            shared = functools.partial(self._shared, Counter())
            services = shared, self.dynamic.__setitem__, functools.partial(self._tensor_map, first), begin
            with self.writer.when(guard):
                settings.emit(kernel, Block(self.writer, scalar, evaluator, own, thread, *services))
            self.iterations = max(self.iterations, self.writer.iterations - before)

    def _before_wait(
        self, launch: Launch, choices: Sequence[Settings], counts: list[int], number: Index, thread: Index
    ) -> None:
        """What a template may do while the kernels that it depends on still run."""
        first = 0
        for kernel, settings, count in zip(launch, choices, counts, strict=True):
            if early := getattr(settings, "before_wait", None):
                own, guard = within(number, count)
                with self.writer.when(guard):
                    early(
                        kernel, self.writer, own, thread, functools.partial(self._view, False, first, lanes=1)
                    )
            number, first = number - count, first + len(kernel.operands)

    def _view(self, words_only: bool, first: int, operand: int, lanes: int) -> Array:
        key = first + operand, lanes
        if key not in self.parameters:
            type = self.operands[key[0]]
            stem, dtype = "operand", DTYPES[type.dtype].storage.name + ("x4" if lanes == 4 else "")
            if is_half(type.dtype) and lanes > 1:
                dtype = "uint32" + f"x{lanes // 2}" * (lanes > 2)
            elif is_half(type.dtype) and words_only:
                stem, dtype = LONE_HALVES, "uint32"
            pointer = tirx.Var(self.writer.name(stem), ir.PointerType(ir.PrimType(dtype), "global"))
            self.parameters[key] = pointer, self.writer.view(pointer, ceil_div(type.size, lanes), dtype)
        return self.parameters[key][1]

    def _tensor_map(self, first: int, map: TensorMap) -> Expr:
        key = map._replace(parameter=first + map.parameter)
        if key not in self.maps:
            self.maps[key] = tirx.Var(self.writer.name("map"), ir.PointerType(tirx.TensorMapType()))
        return tirx.address_of(self.maps[key])

    def _shared(self, taken: Counter[str], size: int, dtype: str) -> Array:
        key = dtype, taken[dtype]
        taken[dtype] += 1
        if size > self.shared_sizes.get(key, 0):
            self.shared_sizes[key] = size
            self.outgrew_shared |= key in self.shared_arrays
        if key not in self.shared_arrays:
            self.shared_arrays[key] = self.writer.array(self.shared_sizes[key], dtype, "shared")
        return self.shared_arrays[key]

    def finish(self, name: str, target: Any) -> DeviceFunction:
        body = self.writer.body()
        axes = {"threadIdx.x": (self.thread_var, self.threads), "blockIdx.x": (self.block_var, self.blocks)}
        for tag, (var, extent) in axes.items():
            axis = tirx.IterVar(ir.Range(integer(0), integer(extent)), var, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", integer(extent), body)
        attrs = {"tirx.launch_bounds_min_blocks_per_sm": min(self.dynamic.values())} if self.dynamic else {}
        keys = sorted(self.parameters)
        parameters = [*(self.parameters[key][0] for key in keys), *self.maps.values()]
        shared_bytes = sum(
            n * (16 if dtype.endswith("x4") else 4) for (dtype, _), n in self.shared_sizes.items()
        )
        return DeviceFunction(
            lambda: kernel_function(parameters, body, name, target).with_attr(attrs),
            self.blocks,
            (*(operand for operand, _ in keys), *(each.parameter for each in self.maps)),
            shared_bytes,
            self.iterations,
            max(self.dynamic, default=0),
            self.threads,
            tuple(each._replace(parameter=n) for n, each in enumerate(self.maps, len(keys))),
        )
