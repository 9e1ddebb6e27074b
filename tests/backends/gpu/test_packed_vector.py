import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.cuda.kernels import packed_vector
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu import turned_codes
from gradkiln.backends.gpu.packed_vector import PackedVector
from gradkiln.backends.templates import template_for
from gradkiln.ir.state.packed import InMemory, stored_words

from support.kernels import Case, Half, case, check, check_forced, part

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


def codes(shape, storage, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape[0] * shape[1], "float32")
    return stored_words(InMemory("float32", values), shape, storage, "").view("int32")


def gated(storages, rows, length):
    """Two products of one vector, which a norm scales."""
    shape = rows, length
    words = [codes(shape, storage, seed) for seed, storage in enumerate(storages)]

    def build(b, x, bias, *words):
        def total(terms):
            return b.emit("sum", b.broadcast_to(terms, shape), axes=(1,))

        gate, up = (
            total(b.emit("unpack", own, shape=shape, storage=storage, dtype="float32") * x)
            for own, storage in zip(words, storages, strict=True)
        )
        return (gate - 0.5 * up) * b.emit("rsqrt", total(x * x)) + bias

    return part(build, (1, length), (rows, 1), *words)


def cases():
    return [
        Case("rows across warps", [gated(("nf4", "nf4"), 25, 2304)]),
        Case("narrow groups", [gated(("nf4", "int8"), 37, 576)]),
        Case("joined", [gated(("int8", "int8"), 6, 192), part(lambda b, x: x + 1.0, (3000,))]),
    ]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_it_compiles_without_a_gpu(arch):
    spec = spec_for(arch)
    assert all(template_for(each.launch[0], spec) is packed_vector for each in cases())
    binaries, codes = compile_launches([each.launch for each in cases()[1:]], spec)
    assert all(code.name.encode() in binaries[code.binary] for code in codes)


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_it_is_right(need_or_emulate, backend):
    device, (wide, narrow, joined) = open_device(need_or_emulate(backend)), cases()
    kind = type(template_for(wide.launch[0], device.spec).default(wide.launch[0], device.spec))
    assert issubclass(kind, PackedVector)
    forced = [(wide, kind(64, 2, 2)), (narrow, kind(8, 4, 2)), (narrow, kind(32, 1, 1)), (joined, None)]
    check_forced(backend, forced)


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_codes_are_widened_and_transposed(need_or_emulate, backend):
    def turned(storage, shape, extra):
        def build(b, words, more):
            wide = b.emit("unpack", words, shape=shape, storage=storage, dtype="bfloat16")
            return b.emit("concat", more, b.emit("transpose", wide, axes=(1, 0)), axis=0)

        return case(storage, build, codes(shape, storage), Half("bfloat16", (extra, shape[0])))

    spec = open_device(need_or_emulate(backend)).spec
    found = [turned("nf4", (44, 320), 12), turned("int8", (36, 70), 2)]
    assert all(template_for(each.launch[0], spec) is turned_codes for each in found)
    check(backend, found)
