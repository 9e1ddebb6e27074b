import numpy as np
import pytest

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.cuda.kernels import packed_vector
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.templates import template_for
from gradkiln.ir.state.packed import InMemory, stored_words

from support.kernels import Case, compare, execute, part

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


def gated(storages, rows, length):
    """Two products of one vector, which a norm scales."""
    shape, random = (rows, length), np.random.default_rng(rows)
    values = (InMemory("float32", random.standard_normal(rows * length, "float32")) for _ in storages)
    words = [stored_words(x, shape, each, "").view("int32") for x, each in zip(values, storages, strict=True)]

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
        Case("rows across warps", [gated(("nf4", "nf4"), 24, 2304)]),
        Case("narrow groups", [gated(("nf4", "int8"), 37, 576)]),
        Case("joined", [gated(("int8", "int8"), 6, 192), part(lambda b, x: x + 1.0, (3000,))]),
    ]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_it_compiles_without_a_gpu(arch):
    spec = spec_for(arch)
    assert all(template_for(each.launch[0], spec) is packed_vector for each in cases())
    binaries, codes = compile_launches([each.launch for each in cases()[1:]], spec)
    assert all(code.name.encode() in binaries[code.binary] for code in codes)


@pytest.mark.parametrize("number, choices", [(0, [0, -1]), (1, [0]), (2, [0])])
def test_it_is_right(need_or_emulate, number, choices):
    device, each = open_device(need_or_emulate("cuda")), cases()[number]
    space = list(settings_space(each.launch[0], device.spec))
    for choice in choices:
        binaries, codes = compile_launches([each.launch], device.spec, {each.launch[0].key: space[choice]})
        compare(each, execute("cuda", each, *device.load(binaries, codes), *codes))
