from gradkiln.ir.ops.full_precision import FULL
from gradkiln.ir.program import Builder, decode
from gradkiln.ir.types import Origin, TensorType


def described(value):
    operands = [arg.type for arg in value.args]
    return value.op, repr(sorted(value.attrs.items())), operands, value.type, value.origin


def test_calls_that_share_attributes_or_nearly_do_are_read_back_as_written():
    b = Builder()
    for line, type in enumerate([TensorType((2, 2)), TensorType((3, 3)), TensorType((2, 2))], 1):
        x, b.origin = b.slot(f"x{line}", type), Origin("model.py", line)
        for axis in (0, 1):
            b.emit("sum", x, axes=(axis,))
            b.emit("max", x, axes=(axis,))
            b.emit("concat", *[x] * (line + 1), axis=axis)
        for fill in (0.0, -0.0):
            b.pad(x, (4, 4), fill)
        b.reshape(x, (1, *type.shape))
        b.emit("broadcast_to", x, shape=(1, *type.shape))
        b.emit("matmul", x, x)
        b.emit("matmul", x, x, **{FULL: 1})
    written = {f"y{n}": value for n, value in enumerate(b.values) if value.op != "slot"}
    expected = list(map(described, written.values()))
    assert list(map(described, decode(b.finish(written)).results.values())) == expected
