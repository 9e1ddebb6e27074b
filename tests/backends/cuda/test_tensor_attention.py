"""Attention on tensor cores: each way to multiply and to bring tiles in, at odd sizes."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.kernels import attention
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.ir.dtypes import rounded
from gradkiln.ir.ops import OPS
from gradkiln.passes.precision.casts import narrowed

from support.kernel_cases.pieces import one
from support.kernels import Half, case, compare, execute

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

KERNELS = ("attention", "attention_lse"), ("attention_dq",), ("attention_dk", "attention_dv")
# With one key dq and dk are zero, which leaves no size to measure their rounding errors against.
FORWARD_AND_DV = KERNELS[0], ("attention_dv",)


class Problem(NamedTuple):
    """With `rows_first`, memory holds [batch, rows, heads, dim], as a projection leaves it.

    With `fused`, the kernel computes its queries and keys, and scales its results.
    """

    dtype: str
    q: tuple
    k: tuple
    value_dim: int
    causal: bool = False
    window: int = 0
    masked: bool = False
    rows_first: bool = False
    fused: bool = False
    scale: float | None = None
    kernels: tuple = KERNELS


PROBLEMS = {
    "causal": Problem("bfloat16", (2, 2, 1000, 64), (2, 1, 1000, 64), 64, causal=True, rows_first=True),
    "fused": Problem("float16", (2, 4, 77, 64), (2, 2, 77, 64), 64, causal=True, rows_first=True, fused=True),
    "one token": Problem("bfloat16", (3, 2, 1, 16), (3, 2, 1, 16), 16, causal=True, kernels=FORWARD_AND_DV),
    "masked and aligned": Problem("bfloat16", (1, 2, 200, 128), (1, 1, 150, 128), 128, True, masked=True),
    "more keys": Problem("float16", (1, 2, 131, 24), (1, 2, 391, 24), 40, causal=True, scale=-0.2),
    "masked": Problem("float16", (2, 1, 70, 20), (2, 1, 45, 20), 9, masked=True),
    "window": Problem("float16", (1, 2, 600, 96), (1, 1, 333, 96), 56, window=40),
    "causal window": Problem("bfloat16", (1, 1, 600, 32), (1, 1, 600, 32), 32, causal=True, window=150),
    "one query": Problem("bfloat16", (1, 4, 1, 128), (1, 2, 200, 128), 128, scale=0.05),
    "results apart": Problem(
        "bfloat16",
        (1, 1, 300, 64),
        (1, 1, 300, 64),
        64,
        kernels=tuple((op,) for op in (*KERNELS[0], *KERNELS[2])),
    ),
}
QUICK_TO_EMULATE = ("masked", "causal window")


def cases(name):
    dtype, q, k, value_dim, causal, window, masked, rows_first, fused, scale, kernels = PROBLEMS[name]
    rng, attrs = (
        np.random.default_rng(0),
        {"scale": scale or q[3] ** -0.5, "causal": causal, "window": window},
    )
    shapes = q, k, (*k[:3], value_dim), (*q[:3], value_dim)
    arrays = [rounded(rng.standard_normal(shape, "float32"), dtype).astype("float32") for shape in shapes]
    masks = [(rng.random((q[2], k[2])) < 0.6) & (np.arange(q[2]) != 3)[:, None]] if masked else []
    seen = [-x if fused else x for x in arrays[:2]]
    result, lse = (OPS["attention"].reference(*seen, arrays[2], *masks, result=n, **attrs) for n in (0, 1))
    rows = [x.astype("float32") for x in (lse, (result * arrays[3]).sum(-1, keepdims=True))]
    axes = (0, 2, 1, 3) if rows_first else (0, 1, 2, 3)
    halves = [Half(dtype, array.transpose(axes).copy()) for array in arrays]
    # The weights are rounded to the half type before the second product, as in every flash attention.
    unit = 2.0**-8 if dtype == "bfloat16" else 2.0**-11
    # The first keys of a long causal sequence have far larger gradients and errors than the typical key.
    units = 16 if causal and q[2] >= 1000 else 8
    for ops in kernels:

        def build(b, *values, ops=ops):
            values = [b.emit("transpose", x, axes=axes) if x.dtype == dtype else x for x in values]
            if not fused:
                return [one(op, **attrs)(b, *values) for op in ops]
            values[:2] = (
                narrowed(b, b.emit("neg", b.emit("cast", x, dtype="float32")), dtype) for x in values[:2]
            )
            return [one(op, **attrs)(b, *values) * 0.5 for op in ops]

        operands = halves[:3] if ops[0] in KERNELS[0] else halves + rows
        yield case(f"{name}: {ops[0]}", build, *operands, *masks, rtol=2 * unit, atol=units * unit)


def variants(kernel, spec):
    """The default, and enough of the others that each field takes each of its values."""
    seen, found = set(), []
    for settings in attention.ranked(kernel, spec):
        fields = set(vars(settings).items())
        if not fields <= seen:
            seen |= fields
            found.append(settings)
    return found


# Rows of 20 or 9 halves are not aligned for the copy engine, and it cannot compute an operand.
@pytest.mark.parametrize(
    ("arch", "name", "maps"),
    [
        ("sm_80", "masked", [0, 0, 0]),
        ("sm_90", "masked", [0, 0, 0]),
        ("sm_90", "more keys", [3, 4, 4]),
        ("sm_90", "fused", [0, 0, 0]),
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
        settings = [[one] for one in variants(*each.launch, spec)]
        binaries, codes = codegen.compile_launches([each.launch] * len(settings), spec, settings)
        for function, code in zip(device.load(binaries, codes), codes, strict=True):
            compare(each, execute("cuda", each, function, code))
