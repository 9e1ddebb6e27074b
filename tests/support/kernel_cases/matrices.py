"""Cards with cooperative matrices, and cases for the templates that use them."""

from gradkiln.backends.vulkan.kernels import attention, contraction
from gradkiln.ir.device import DeviceSpec, MatrixShape
from gradkiln.ir.ops import Kind

from support.kernel_cases import half_attention, tiled
from support.kernel_cases.half_attention import Problem
from support.kernels import Half, case, variants


def card(name, shape, lanes, shared_kib, dtypes=("bfloat16", "float16")):
    matrices = tuple(MatrixShape(dtype, *shape) for dtype in dtypes)
    limits = {"shared_bytes": 1024 * shared_kib, "max_grid": 65535, "max_operands": 64}
    units = {"tensor_cores": "coopmat", "spirv": True, "matrices": matrices, "subgroup_size": lanes}
    return DeviceSpec("vulkan", name, "discrete", 100, 2, 1e6, 1.5e7, **limits, **units)


CARDS = [
    card("NVIDIA", (16, 16, 16), 32, 48),
    card("AMD", (16, 16, 16), 32, 64),
    card("AMD in waves of 64", (16, 16, 16), 64, 64, ["float16"]),
    card("Intel Xe-HPG", (8, 8, 16), 32, 64),
    card("Intel Xe2", (8, 16, 16), 32, 48),
    card("Intel Xe2 in 16 lanes", (8, 16, 16), 16, 48),
]


def products(dtype):
    def merged(b, x, first, second):
        return b.emit("cast", x, dtype=dtype) @ b.emit("concat", first, second, axis=1)

    yield tiled.product("NN", dtype, 136, 200, 264)
    yield tiled.product("NT", dtype, 72, 136, 40)
    yield tiled.product("TN", dtype, 136, 72, 72)
    yield tiled.product("TT", dtype, 131, 67, 37)
    yield case("merged", merged, (40, 72), Half(dtype, (72, 24)), Half(dtype, (72, 48)))
    yield case("batched", lambda b, x, y: x @ y, Half(dtype, (2, 3, 9, 8)), Half(dtype, (2, 3, 8, 5)))


def convolutions(dtype):
    yield from tiled.convolutions(dtype, (3, 13, 11, 24), (64, 3, 3, 24), (2, 2), (1, 1), parts=2)
    yield from tiled.convolutions(dtype, (2, 8, 7, 6), (10, 1, 3, 3), (2, 1), (0, 1), groups=2)


def tile_sums(dtype):
    yield tiled.forward(dtype, (4, 8, 12, 8), 72)
    yield tiled.backward(dtype, (3, 8, 8, 16), 136)
    yield tiled.softmax(dtype, 320, 44)


def attentions(dtype):
    problems = {
        "causal": Problem(dtype, (2, 4, 300, 16), (2, 2, 300, 16), 16, causal=True, rows_first=True),
        "window": Problem(dtype, (1, 1, 290, 8), (1, 1, 131, 8), 20, window=40, fused=True),
        "everything": half_attention.PROBLEMS["everything"]._replace(
            dtype=dtype, q=(2, 2, 45, 9), k=(2, 1, 70, 9), value_dim=9
        ),
    }
    for name, problem in problems.items():
        yield from half_attention.cases(name, problem, packs=False)


GROUPS = products, convolutions, tile_sums, attentions


def offered(each, spec):
    (kernel,) = each.launch
    template = attention if kernel.kind is Kind.ATTENTION else contraction
    assert template.accepts(kernel, spec)
    return variants(template.ranked(kernel, spec))
