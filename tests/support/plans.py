"""Plans run in NumPy on raw bytes, so that scheduling and memory are tested apart from any back end."""

import numpy as np

from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.dtypes import DTYPES
from gradkiln.ir.plan import KernelCode
from gradkiln.ir.reference import run_kernel
from gradkiln.passes.context import PassContext
from gradkiln.passes.plan.planning import make_plan

SERIAL = DeviceSpec("cpu", "a processor", "any", 2, 2.0, 2e4, 1e5, alignment=64)
BRANCHING = DeviceSpec("cuda", "a card", "sm_90", 132, 1.5, 3e6, 3e7, branches=True)


def plan_of(module, spec, disabled=()):
    """The plan, and the launch behind each of its kernels."""
    launches = []

    def compile(given):
        launches.extend(given)
        return [b""], [KernelCode(f"k{n}", 0, 1, 1, ()) for n in range(len(given))]

    return make_plan(module, PassContext(spec, disabled=disabled), compile), launches


def shuffled(plan, rng):
    """The dispatches in a random order that respects the plan's dependencies."""
    waits = {n: set(earlier) for n, earlier in enumerate(plan.dependencies())}
    while waits:
        chosen = rng.choice([n for n, earlier in waits.items() if earlier.isdisjoint(waits)])
        del waits[chosen]
        yield plan.dispatches[chosen]


def execute(plan, launches, slots, rng):
    """The slots after one run. A launch's members run one by one in a random order, so hazards show."""
    arenas = [np.full(size, 255, "uint8") for size in plan.arenas]
    memory = {}

    def view(index):
        buffer = plan.buffers[index]
        storage = DTYPES[buffer.type.dtype].storage
        if buffer.slot is None:
            raw = arenas[buffer.arena][buffer.offset : buffer.offset + buffer.type.nbytes]
            return raw.view(storage).reshape(buffer.type.shape)
        if buffer.slot not in memory:
            memory[buffer.slot] = np.array(slots.get(buffer.slot, np.zeros(buffer.type.shape)), storage)
        return memory[buffer.slot]

    for index, data in plan.constants.items():
        view(index)[...] = np.frombuffer(data, view(index).dtype).reshape(view(index).shape)
    for dispatch in shuffled(plan, rng):
        operands = iter(dispatch.operands)
        members = [
            (kernel, [view(next(operands)).reshape(type.shape) for type in kernel.operands])
            for kernel in launches[dispatch.kernel]
        ]
        for n in rng.permutation(len(members)):
            kernel, views = members[n]
            inputs, outputs = views[: kernel.inputs], views[kernel.inputs :]
            for o, output in enumerate(outputs):
                assert not any(np.shares_memory(output, other) for other in outputs[:o])
                for i, input in enumerate(inputs):
                    if np.shares_memory(input, output):
                        assert input.ctypes.data == output.ctypes.data and kernel.may_overwrite(i, o)
            for output, result in zip(outputs, run_kernel(kernel, [x.copy() for x in inputs]), strict=True):
                output[...] = result
    for index, data in plan.constants.items():
        assert view(index).tobytes() == data
    return {**slots, **memory}
