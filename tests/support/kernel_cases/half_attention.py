"""Attention in half types, for the templates that use tensor cores."""

from typing import NamedTuple

import numpy as np

from gradkiln.ir.dtypes import rounded
from gradkiln.ir.ops import OPS
from gradkiln.passes.precision.casts import narrowed

from .pieces import one
from support.kernels import Half, case

KERNELS = ("attention", "attention_lse"), ("attention_dq",), ("attention_dk", "attention_dv")
# With one key dq and dk are zero, which leaves no size to measure their rounding errors against.
FORWARD_AND_DV = KERNELS[0], ("attention_dv",)


class Problem(NamedTuple):
    """With `rows_first`, memory holds [batch, rows, heads, dim], as a projection leaves it.

    With `fused`, the kernel computes its queries and keys, and scales its results.
    `packed` names a mask of MASKS, and `bias` is a shape.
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
    packed: str | None = None
    bias: tuple | None = None
    softcap: float = 0.0
    dropout: float = 0.0


# From the image, the head, the query and the key. The second image has whole tiles that nothing sees.
MASKS = {
    "padding": lambda n, h, i, j: j < 170 - 139 * n,
    "left padding": lambda n, h, i, j: j >= 3 + 150 * n,
    "segments": lambda n, h, i, j: (i // (70 + 90 * n) == j // (70 + 90 * n)) & ((i + j) % 5 != h),
}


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
    "dropout": Problem("bfloat16", (2, 2, 520, 64), (2, 2, 520, 64), 64, True, rows_first=True, dropout=0.1),
    "all dropped": Problem("float16", (1, 1, 40, 16), (1, 1, 40, 16), 16, dropout=1.0),
    "padding": Problem("bfloat16", (2, 2, 256, 64), (2, 2, 256, 64), 64, packed="padding", dropout=0.1),
    "left padding": Problem("bfloat16", (2, 2, 300, 64), (2, 1, 300, 64), 64, True, packed="left padding"),
    "segments": Problem("float16", (2, 2, 410, 128), (2, 1, 333, 128), 128, window=100, packed="segments"),
    "bias": Problem("bfloat16", (2, 2, 200, 64), (2, 2, 256, 64), 64, bias=(1, 2, 200, 256), dropout=0.1),
    "bias of rows": Problem(
        "bfloat16", (2, 1, 150, 64), (2, 1, 200, 64), 64, packed="padding", bias=(150, 1)
    ),
    "softcap": Problem("bfloat16", (1, 2, 200, 256), (1, 1, 200, 256), 256, True, softcap=1.5),
    "wide": Problem("float16", (1, 1, 150, 192), (1, 1, 77, 192), 136),
    "everything": Problem(
        "float16", (2, 2, 45, 24), (2, 1, 70, 24), 24, packed="padding", bias=(45, 70), softcap=2, dropout=0.3
    ),
}


def _extras(problem, rng):
    """The mask, the bias and the seeds, as far as the problem has them."""
    scores, found = (*problem.q[:3], problem.k[2]), []
    if problem.masked:
        found.append((rng.random(scores[2:]) < 0.6) & (np.arange(scores[2]) != 3)[:, None])
    if problem.packed:
        found.append(MASKS[problem.packed](*np.indices(scores, sparse=True)))
    if problem.bias:
        bias, lowest = rng.standard_normal(problem.bias, "float32"), np.finfo("float32").min
        bias[..., 3, :], bias[..., 4, :], bias[..., 5, :40], bias[..., 6, :40] = (-np.inf, lowest) * 2
        found.append(bias)
    if problem.dropout:
        found.append(rng.integers(2**31, size=(*scores[:2], 1, 1), dtype="int32"))
    return found


def _packed(mask, columns):
    hidden = np.broadcast_to(~mask, (*mask.shape[:3], columns))
    hidden = np.pad(hidden, [(0, 0)] * 3 + [(0, -columns % 32)], constant_values=True)
    words = np.ascontiguousarray(np.packbits(hidden, axis=3, bitorder="little")).view("int32")
    seen = np.stack([(words[:, :, i : i + 128] != -1).any((1, 2)) for i in range(0, words.shape[2], 128)], 1)
    skips = [np.where(seen.any(2), each.argmax(2), words.shape[3]) for each in (seen, seen[..., ::-1])]
    return words, np.stack(skips, 2)[:, None].astype("int32")


def cases(name, problem=None, packs=True):
    """Those of a problem of PROBLEMS, or of another. Only CUDA takes a mask that is packed."""
    problem = problem or PROBLEMS[name]
    dtype, q, k, value_dim, causal, window, _, rows_first, fused, scale, kernels, *_ = problem
    rng, attrs = (
        np.random.default_rng(0),
        {"scale": scale or q[3] ** -0.5, "causal": causal, "window": window},
    )
    shapes = q, k, (*k[:3], value_dim), (*q[:3], value_dim)
    arrays = [rounded(rng.standard_normal(shape, "float32"), dtype).astype("float32") for shape in shapes]
    masks = _extras(problem, rng)
    attrs |= {key: float(value) for key in ("softcap", "dropout") if (value := getattr(problem, key))}
    seen = [-x if fused else x for x in arrays[:2]]
    result, lse = (OPS["attention"].reference(*seen, arrays[2], *masks, result=n, **attrs) for n in (0, 1))
    rows = [x.astype("float32") for x in (lse, (result * arrays[3]).sum(-1, keepdims=True))]
    axes = (0, 2, 1, 3) if rows_first else (0, 1, 2, 3)
    halves = [Half(dtype, array.transpose(axes).copy()) for array in arrays]
    # The weights are rounded to the half type before the second product, as in every flash attention.
    unit = 2.0**-8 if dtype == "bfloat16" else 2.0**-11
    # The first keys of a long causal sequence have far larger gradients and errors than the typical key.
    units = 16 if causal and q[2] >= 1000 else 8
    attrs |= {"packed": 1} if problem.packed and packs else {}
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
        extras = masks
        if problem.packed and packs:
            mask, columns = (masks[0].mT, q[2]) if ops[0] in KERNELS[2] else (masks[0], k[2])
            extras = [*masks[1:], *_packed(mask, columns)]
        yield case(f"{name}: {ops[0]}", build, *operands, *extras, rtol=2 * unit, atol=units * unit)
