"""Kernels with more elements than int32 counts. tests/long/large_tensors.py trains on such a tensor."""

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Call, Region
from gradkiln.backends.tir import writer
from gradkiln.ir.dtypes import from_memory, to_memory
from gradkiln.ir.program import Builder, kernel_of
from gradkiln.ir.support.errors import DeviceError
from gradkiln.ir.types import TensorType

from support.kernel_cases import GROUPS, cases
from support.kernels import Half, case, check

HOPPER = spec_for("sm_90")


def kernel(build, *types):
    b = Builder()
    slots = [b.slot(f"x{n}", type) for n, type in enumerate(types)]
    output = build(b, *slots)
    return kernel_of(slots, b.values[len(slots) :], [output])


def product(rows):
    halves = (TensorType(shape, "bfloat16") for shape in ((rows, 1024), (1024, 151_936)))
    return kernel(lambda b, x, w: b.cast(x @ w, "bfloat16"), *halves)


@pytest.mark.parametrize(("backend", "stride"), [("cpu", 25), ("cuda", 1000)])
def test_templates_give_the_same_with_long_offsets(backend, stride, need_or_emulate, monkeypatch):
    monkeypatch.setattr(writer, "SHORT_REACH", 40)
    halves = Half("bfloat16", (72, 40)), Half("bfloat16", (40, 88))
    chosen = [
        case("halves", lambda b, x, w: x @ w, *halves),
        case("turned", lambda b, x: b.reshape(b.emit("transpose", x, axes=(2, 0, 1)), (315,)), (5, 7, 9)),
        *(each for group in GROUPS for each in cases(group)[::stride]),
    ]
    assert "int64_t" in codegen.program_source(chosen[0].launch, HOPPER, None)
    check(need_or_emulate(backend), chosen)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_rows_are_found_on_both_sides_of_the_last_short_offset(backend, need_or_emulate):
    """The host gives the table memory only where it is touched."""
    device, width = open_device(need_or_emulate(backend)), 1001
    last = 2**31 // width
    ids, rows = (
        np.int32([last + 5, 0, last, last - 1, last + 1]),
        np.arange(5 * width).reshape(5, width) % 251,
    )
    types = TensorType((last + 6, width), "bfloat16"), TensorType((5,), "int32")
    lookup = kernel(lambda b, table, ids: b.emit("take", table, ids, axis=0), *types)
    table, given, found = memories = [device.allocate(type.nbytes) for type in lookup.operands]
    device.write(given, ids)
    for id, row in zip(ids.tolist(), rows, strict=True):
        device.write(table, to_memory(row, "bfloat16").view("uint16")[:width], 2 * width * id)
    binaries, (code,) = compile_launches([(lookup,)], device.spec)
    regions = tuple(Region(memories[n], 0, memories[n].nbytes, n == 2) for n in code.arguments)
    device.record([Call(*device.load(binaries, [code]), code, regions)])()
    np.testing.assert_array_equal(from_memory(device.read(found), rows.size, "bfloat16"), rows.ravel())


def test_only_a_large_product_has_long_offsets_and_it_keeps_the_copy_engine():
    small, large = (codegen.program_source((product(rows),), HOPPER, None) for rows in (14_134, 131_072))
    assert "int64_t" not in small and "int64_t" in large and "copy_box" in large
    assert compile_launches([(product(131_072),)], HOPPER)[0][0]


def test_a_count_that_must_be_short_is_refused():
    rows = kernel(lambda b, x: x @ x, TensorType((2**16, 2**16, 8, 8)))
    with pytest.raises(DeviceError, match=r"matmul of float32\[65536, 65536, 8, 8\].*2,147,483,647"):
        compile_launches([(rows,)], open_device("cpu").spec)
