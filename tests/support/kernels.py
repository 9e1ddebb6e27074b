"""Hand-built kernels, and a harness that runs them on a device beside the float64 reference.

`check(device, cases)` compiles and checks any cases; `support/kernel_cases` holds the suite's own.
"""

import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradkiln.backends import compile_launches
from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Call, Region
from gradkiln.backends.table import back_end_of
from gradkiln.ir.dtypes import from_memory, is_half, rounded, to_memory
from gradkiln.ir.kernel import Kernel
from gradkiln.ir.program import Builder, Value, kernel_of
from gradkiln.ir.reference import run_kernel
from gradkiln.ir.types import TensorType

# A NaN, and two in either half type, so that a read past either end of an operand spoils the result.
CANARY = 0x7FD57FD5
# The gap between neighbours, relative to the larger of their size and the least normal number.
SPACING = {"bfloat16": (2.0**-7, 2.0**-126), "float16": (2.0**-10, 2.0**-14)}


class Half(NamedTuple):
    """An input that is stored in a half type: an array to round, or the shape of a random normal one."""

    dtype: str
    source: object


class Part(NamedTuple):
    """A kernel with its inputs. `overwrites` maps an output to the input whose memory it takes."""

    kernel: Kernel
    arrays: tuple
    overwrites: dict


@dataclass(eq=False)
class Case:
    """One launch. An element may be off by `rtol` of itself plus `atol` of its tensor's typical size."""

    name: str
    parts: list = field(repr=False)
    rtol: float = 1e-5
    atol: float = 1e-5

    @property
    def launch(self):
        return tuple(part.kernel for part in self.parts)


def part(build, *inputs, overwrites=None):
    """`build(b, *values)` gives the outputs. An input is an array, or the shape of a random normal one."""
    halves = {n: x.dtype for n, x in enumerate(inputs) if isinstance(x, Half)}
    inputs = [x.source if isinstance(x, Half) else x for x in inputs]
    rng = np.random.default_rng(zlib.crc32(repr([getattr(x, "shape", x) for x in inputs]).encode()))
    arrays = tuple(x if isinstance(x, np.ndarray) else rng.standard_normal(x, "float32") for x in inputs)
    arrays = tuple(rounded(x, halves[n]) if n in halves else x for n, x in enumerate(arrays))
    b = Builder()
    slots = [b.slot(f"x{n}", TensorType(x.shape, halves.get(n, x.dtype.name))) for n, x in enumerate(arrays)]
    outputs = build(b, *slots)
    kernel = kernel_of(slots, b.values[len(slots) :], [outputs] if isinstance(outputs, Value) else outputs)
    kernel.verify()
    for output, source in (overwrites or {}).items():
        assert kernel.may_overwrite(source, output)
    return Part(kernel, arrays, overwrites or {})


def case(name, build, *inputs, overwrites=None, **tolerances):
    return Case(name, [part(build, *inputs, overwrites=overwrites)], **tolerances)


def pretend(monkeypatch, **changes):
    device = open_device("cpu")
    monkeypatch.setattr(device, "spec", dataclasses.replace(device.spec, **changes))


def load(device_name, cases):
    """For each case, its function and its code, all from one compilation."""
    device = open_device(device_name)
    binaries, codes = compile_launches([each.launch for each in cases], device.spec)
    return dict(zip(cases, zip(device.load(binaries, codes), codes, strict=True), strict=True))


def _fenced(device, type, array=None):
    """A region with canaries on both sides, and the words that its memory was given."""
    fence = max(device.spec.alignment, 256) // 4
    words = np.full(type.nbytes // 4 + 2 * fence, CANARY, "int32")
    if array is not None:
        words[fence:-fence] = to_memory(array, type.dtype).view("int32")
    memory = device.allocate(words.nbytes)
    device.write(memory, words)
    return Region(memory, 4 * fence, type.nbytes, array is None), words


def execute(device_name, case, function, code):
    """Each part's outputs, flat, once it is known that nothing else was written."""
    device = open_device(device_name)
    regions, given, results = [], {}, []
    for kernel, arrays, overwrites in case.parts:
        own = {}
        for array, type in zip(arrays, kernel.operands, strict=False):
            if id(array) not in own:
                own[id(array)], words = _fenced(device, type, array)
                given[own[id(array)].memory] = own[id(array)], words
        regions += [own[id(array)] for array in arrays]
        results.append([])
        for n, type in enumerate(kernel.operands[kernel.inputs :]):
            if n in overwrites:
                region, words = given[own[id(arrays[overwrites[n]])].memory]
                region = region._replace(written=True)
            else:
                region, words = _fenced(device, type)
            given[region.memory] = region, words
            regions.append(region)
            results[-1].append((region.memory, type))
    device.record([Call(function, code, tuple(regions[n] for n in code.arguments))])()
    found = {}
    for memory, (region, words) in given.items():
        after = device.read(memory)[: words.nbytes].view("int32")
        inside = slice(region.offset // 4, (region.offset + region.nbytes) // 4)
        found[memory] = after[inside]
        if region.written:
            assert not (after[inside] == CANARY).any(), f"{case.name} left elements unset or read a canary"
            words[inside] = after[inside]
        assert np.array_equal(after, words), f"{case.name} wrote outside its outputs"
    return [
        [from_memory(found[memory], type.size, type.dtype) for memory, type in outputs] for outputs in results
    ]


def compare(case, results):
    for (kernel, arrays, _), outputs in zip(case.parts, results, strict=True):
        for n, (got, wanted) in enumerate(zip(outputs, run_kernel(kernel, arrays), strict=True)):
            label = f"output {n} of {case.name}"
            if got.dtype != "float32":
                np.testing.assert_array_equal(got, wanted.reshape(-1).astype("int32"), label)
                continue
            with np.errstate(over="ignore"):
                wanted = wanted.reshape(-1).astype("float32").astype("float64")
            finite = wanted[np.isfinite(wanted)]
            typical = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
            # GPUs may flush subnormal results to zero.
            slack = case.atol * typical + np.finfo("float32").tiny
            rtol, dtype = case.rtol, kernel.operands[kernel.inputs + n].dtype
            if is_half(dtype) and case.rtol:
                # A result that lies almost midway between two halves may round to either, but few do.
                assert np.mean(~np.isclose(got, wanted, rtol, slack, equal_nan=True)) <= 0.01, label
                rtol, slack = rtol + SPACING[dtype][0], slack + np.prod(SPACING[dtype])
            np.testing.assert_allclose(got, wanted, rtol, slack, err_msg=label)


def check(device_name, cases):
    for each, loaded in load(device_name, cases).items():
        compare(each, execute(device_name, each, *loaded))


def compile_forced(pairs, spec):
    """Binaries and codes for (case, settings) pairs. None stands for the defaults."""
    codegen = back_end_of(spec).codegen()
    launches, settings = zip(*((each.launch, [own] * len(each.launch)) for each, own in pairs), strict=True)
    return codegen.compile_launches(launches, spec, settings)


def check_forced(device_name, pairs):
    """Checks each (case, settings) pair, and gives the last one's results."""
    device, pairs = open_device(device_name), list(pairs)
    binaries, codes = compile_forced(pairs, device.spec)
    for (each, _), function, code in zip(pairs, device.load(binaries, codes), codes, strict=True):
        results = execute(device_name, each, function, code)
        compare(each, results)
    return results


def variants(ranked):
    """The first of the settings, and enough of the others that each field takes each of its values."""
    seen, found = set(), []
    for settings in ranked:
        fields = set(vars(settings).items())
        if not fields <= seen:
            seen |= fields
            found.append(settings)
    return found
