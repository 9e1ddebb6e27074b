"""Products, convolutions and those that also reduce their results, for running at forced settings."""

from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.contraction import in_runs
from gradkiln.ir.types import TensorType

from support.kernels import Half, case

WINDOW = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1, "channels_last": 1}


def product(form, dtype, m, k, n):
    def build(b, x, y, bias):
        sides = zip((x, y), form, strict=True)
        x, y = (b.emit("transpose", z, axes=(1, 0)) if side == "T" else z for z, side in sides)
        return (b.emit("round_tf32", x) @ b.emit("round_tf32", y) if dtype == "tf32" else x @ y) + bias

    shapes = ((k, m) if form[0] == "T" else (m, k)), ((n, k) if form[1] == "T" else (k, n))
    operands = (shape if dtype == "tf32" else Half(dtype, shape) for shape in shapes)
    return case(f"{dtype}-{form}-{m}x{k}x{n}", build, *operands, (n,))


def convolutions(dtype, image, weights, stride, padding, dilation=(1, 1), groups=1, parts=1):
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "channels_last": 1}
    result = OPS["conv2d"].infer(TensorType(image), TensorType(weights), **attrs).shape
    for op, shapes, own in [
        ("conv2d", (image, weights), {}),
        ("conv2d_input_grad", (result, weights), {"size": image[1:3]}),
        ("conv2d_weight_grad", (image, result), {"window": weights[1:3], "parts": parts}),
    ]:
        operands = (shape if dtype == "float32" else Half(dtype, shape) for shape in shapes)
        name = f"{op}-{dtype}-{image}-{weights}-{stride}"
        yield case(name, lambda b, x, y, op=op, own=own: b.emit(op, x, y, **attrs, **own), *operands)


def cut(b, x, product):
    return b.reshape(x, in_runs(product.op, product.attrs, product.shape))


def operands(dtype, *shapes):
    return [shape if dtype == "float32" else Half(dtype, shape) for shape in shapes]


def moments(b, x):
    means = b.emit("sum", x, axes=(1,)) * (1 / x.shape[1])
    return means, b.emit("sum", (x - means) * (x - means), axes=(1,))


def forward(dtype, image, filters):
    """A bias far from zero would ruin a plain sum of squares. The result takes the residual's memory."""

    def build(b, x, w, residual):
        y = b.emit("conv2d", x, w, **WINDOW)
        moved = y + residual + 1000.0
        return moved, *moments(b, cut(b, moved, y))

    given = *operands(dtype, image, (filters, 3, 3, image[3])), (*image[:3], filters)
    return case(f"forward-{dtype}-{image}-{filters}", build, *given, overwrites={0: 2})


def backward(dtype, result, channels):
    def build(b, g, w, x, mean):
        y = b.emit("conv2d_input_grad", g, w, size=result[1:3], **WINDOW)
        wide = b.emit("cast", x, dtype="float32") if dtype != "float32" else x
        masked = b.emit("where", b.emit("greater", wide, 0.0), y, 0.0)
        sums = (b.emit("sum", cut(b, each, y), axes=(1,)) for each in (masked, masked * (wide - mean)))
        return masked, *sums

    shapes = result, (result[3], 3, 3, channels), (*result[:3], channels)
    return case(f"backward-{dtype}-{result}-{channels}", build, *operands(dtype, *shapes), (channels,))


def softmax(dtype, rows, columns):
    """The full result waits for the last reduction, and the first does not depend on the product."""

    def build(b, x, w, other):
        least = b.emit("min", other, axes=(1,))
        y = x @ w
        z = cut(b, y, y) * 0.25
        powers = b.emit("exp", z - b.emit("max", z, axes=(1,)))
        return least, powers / b.emit("sum", powers, axes=(1,))

    given = *operands(dtype, (rows, 24), (24, columns)), in_runs("matmul", {}, (rows, columns))
    return case(f"softmax-{dtype}-{rows}-{columns}", build, *given)
