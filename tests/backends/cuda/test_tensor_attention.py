"""Attention on tensor cores: each way to multiply and to bring tiles in, at odd sizes."""

import dataclasses

import pytest

from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.kernels import attention
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device

from support.kernel_cases.half_attention import PROBLEMS, cases
from support.kernels import compare, execute, variants

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

QUICK_TO_EMULATE = ("masked", "causal window", "everything")


# Rows of 20 or 9 halves are not aligned for the copy engine, and it cannot compute an operand.
@pytest.mark.parametrize(
    ("arch", "name", "maps"),
    [
        ("sm_80", "masked", [0, 0, 0]),
        ("sm_90", "masked", [0, 0, 0]),
        ("sm_90", "more keys", [3, 4, 4]),
        ("sm_90", "fused", [0, 0, 0]),
        ("sm_90", "everything", [3, 4, 4]),
    ],
)
def test_compiles_without_a_gpu(arch, name, maps):
    binaries, codes = codegen.compile_launches([each.launch for each in cases(name)], spec_for(arch))
    assert all(code.name.encode() in binaries[code.binary] and code.dynamic_shared_bytes for code in codes)
    assert [len(code.tensor_maps) for code in codes] == maps


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_matches_the_reference(need, need_or_emulate, instruction, name):
    device = open_device((need_or_emulate if name in QUICK_TO_EMULATE else need)("cuda"))
    if device.spec.tensor_cores not in ("wgmma", instruction):
        pytest.skip(f"{device.spec.name} lacks these instructions")
    spec = dataclasses.replace(device.spec, tensor_cores=instruction)
    for each in cases(name):
        settings = [[one] for one in variants(attention.ranked(*each.launch, spec))]
        binaries, codes = codegen.compile_launches([each.launch] * len(settings), spec, settings)
        for function, code in zip(device.load(binaries, codes), codes, strict=True):
            compare(each, execute("cuda", each, function, code))
