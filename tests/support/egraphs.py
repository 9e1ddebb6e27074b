"""Programs and checks for the tests of the two e-graph passes. Everything runs in the NumPy reference."""

import dataclasses
import math
import re
import shutil

import numpy as np

from gradkiln import Optimizer
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import slots
from gradkiln.ir.types import Constant, TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.passes.training.update import update

from support.updates import rule_for

GPU = DeviceSpec("cuda", "model", "sm_90", 132, launch_us=2.0, bytes_per_us=2.5e6, flops_per_us=3e7)
CPU = DeviceSpec("cpu", "model", "avx2", 2, launch_us=0.5, bytes_per_us=1.5e4, flops_per_us=8e4)
NARROW = dataclasses.replace(GPU, backend="vulkan", max_operands=16)


def context(spec=GPU, **fields):
    return PassContext(dataclasses.replace(spec, **fields), disabled=())


def module_of(make, **inputs):
    """`make(b, **slots)` gives the results. An input is a shape, or a TensorType."""
    b = Builder()
    types = {name: x if isinstance(x, TensorType) else TensorType(x) for name, x in inputs.items()}
    results = make(b, **{name: b.slot(name, type) for name, type in types.items()})
    if not isinstance(results, dict):
        results = {
            f"out{n}": x for n, x in enumerate(results if isinstance(results, tuple | list) else [results])
        }
    return b.finish(results)


def training_module(g, optimizer=None):
    """The graph's loss and gradients, or with an optimizer its whole step."""
    module = autodiff(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g)))
    if optimizer is None:
        return module
    return update(
        module, PassContext(GPU, rule_for(g, Optimizer(optimizer, 0.1)), slots.output(0), disabled=())
    )


def random_slots(module, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.standard_normal(x.shape) if x.dtype == "float32" else rng.integers(0, 3, x.shape)
        for name, x in read(module).slots.items()
    }


def assert_same_values(before, after, tolerance=1e-6):
    """Where the first module gives a finite number, the second gives the same."""
    given = random_slots(before)
    expected, got = reference.run(before, given), reference.run(after, given)
    assert list(got) == list(expected)
    for name, array in expected.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
        if array.dtype.kind == "f":
            finite = np.isfinite(array)
            scale = max(1.0, np.abs(array[finite]).max(initial=0))
            np.testing.assert_allclose(got[name][finite], array[finite], tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(got[name], array)


def operators(module):
    return sorted(x.op for x in read(module).values if x.kind not in (Kind.LEAF, Kind.GENERATOR))


def kernels(module):
    return [x.attrs["kernel"] for x in read(module).values if x.op == "fused" and x.attrs["output"] == 0]


def edited_rules(folder, copy, file, drop=None):
    """A copy of a folder of rules, less those of `file` whose names are in `drop`, or less all of them."""
    for source in folder.glob("*.egg"):
        shutil.copy(source, copy)
    forms = re.split(r"(?m)^(?=\()", (copy / file).read_text())
    doomed = [f':name "{name}"' for name in drop] if drop else [":name"]
    kept = [form for form in forms if not any(name in form for name in doomed)]
    assert len(kept) < len(forms)
    (copy / file).write_text("".join(kept))
    return copy


def random_module(seed, steps=40):
    """Operators of every kind on small odd shapes, with much sharing and many chances to simplify."""
    program = _RandomProgram(seed)
    for _ in range(steps):
        program.grow()
    used = {arg for value in program.b.values for arg in value.args}
    results = [x for x in program.pool if x not in used or program.rng.random() < 0.1]
    named = {f"out{n}": x for n, x in enumerate(results)}
    for name, slot in program.slots.items():
        if program.rng.random() < 0.2:
            named[name] = next((x for x in program.pool[::-1] if x.type == slot.type), slot + 1.0)
    return program.b.finish(named)


class _RandomProgram:
    def __init__(self, seed):
        self.rng, self.b, self.slots = np.random.default_rng(seed), Builder(), {}
        self.pool = [self.fresh(shape) for shape in [(4, 6), (3, 3), (2, 1, 3), (1, 2, 3, 2), ()]]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def fresh(self, shape):
        name = f"x{len(self.slots)}"
        self.slots[name] = self.b.slot(name, TensorType(tuple(shape)))
        return self.slots[name]

    def like(self, shape):
        known = [x for x in self.pool if x.shape == tuple(shape)]
        return self.choose(known) if known and self.rng.random() < 0.7 else self.fresh(shape)

    def partner(self, x):
        narrow = tuple(self.choose([size, 1]) for size in x.shape)[self.rng.integers(len(x.shape) + 1) :]
        array = Constant(self.rng.standard_normal(narrow).astype("float32"))
        return self.choose(
            [
                lambda: self.like(x.shape),
                lambda: self.like(x.shape),
                lambda: self.like(narrow),
                lambda: self.b.broadcast_to(self.like(narrow), x.shape),
                lambda: self.b.full(self.choose([0.0, 1.0, -1.0, 0.5, 3.0]), self.choose([(), x.shape])),
                lambda: self.b.emit("constant", data=array),
            ]
        )()

    def grow(self):
        x = self.choose(self.pool[-4:] if self.rng.random() < 0.7 else self.pool)
        moves = [self.unary, self.binary, self.binary, self.binary, self.select, self.reshape, self.widen]
        if x.shape:
            moves += [self.reduce, self.normalise, self.transpose, self.slice, self.place, self.concat]
            moves += [self.pieces, self.gather]
        if len(x.shape) >= 2:
            moves += [self.matmul, self.matmul, self.projections]
        if len(x.shape) == 4:
            moves += [self.attention, self.attention, self.image]
        made = self.choose(moves)(x)
        self.pool += [y for y in (made if isinstance(made, list) else [made]) if y.type.size <= 400]

    def unary(self, x):
        return self.b.emit(self.choose(["neg", "neg", "tanh", "relu", "sigmoid", "sin"]), x)

    def binary(self, x):
        operands = [x, self.partner(x)][:: self.choose([1, -1])]
        if self.rng.random() < 0.1:
            return x / self.choose([2.0, -1.0, self.b.emit("abs", operands[0]) + 1.0])
        return self.b.emit(self.choose(["add", "add", "sub", "mul", "mul", "maximum"]), *operands)

    def select(self, x):
        odd = self.b.emit("remainder", self.b.emit("iota", shape=x.shape[-1:]) * 1 + 0, 2)
        condition = self.choose(
            [self.b.emit("equal", odd, 0), self.b.emit("greater", self.partner(x), 0.123)]
        )
        return self.b.emit("where", condition, x, self.partner(x))

    def reshape(self, x):
        size = x.type.size
        part = self.choose([n for n in range(1, size + 1) if size % n == 0])
        shapes = [(size,), (part, size // part), (part, 1, size // part), (1, 1, part, size // part), x.shape]
        return self.b.emit("reshape", x, shape=self.choose(shapes))

    def widen(self, x):
        shape = tuple(self.choose([1, 3]) if size == 1 else size for size in (1, *x.shape)[-4:])
        return self.b.emit("broadcast_to", x, shape=shape)

    def axes(self, x):
        return tuple(n for n in range(len(x.shape)) if self.rng.random() < 0.4) or (len(x.shape) - 1,)

    def reduce(self, x):
        return self.b.emit(self.choose(["sum", "sum", "max", "min"]), x, axes=self.axes(x))

    def normalise(self, x):
        axes = self.axes(x)
        powers = self.b.emit("exp", x - self.b.emit("max", x, axes=axes))
        total = self.b.emit("sum", powers, axes=axes)
        return [total, self.choose([powers / total, self.b.emit("log", powers / total)])]

    def transpose(self, x):
        return self.b.emit("transpose", x, axes=tuple(map(int, self.rng.permutation(len(x.shape)))))

    def slice(self, x):
        starts, steps, shape = [0] * len(x.shape), [1] * len(x.shape), list(x.shape)
        for axis in self.axes(x):
            starts[axis], steps[axis] = int(self.rng.integers(shape[axis])), self.choose([1, 1, 1, 2, -1])
            most = len(range(shape[axis])[starts[axis] :: steps[axis]])
            shape[axis] = int(self.rng.integers(1, most + 1))
        return self.b.emit("slice", x, starts=tuple(starts), steps=tuple(steps), shape=tuple(shape))

    def placed(self, x, axis, start, size, fill=0.0):
        starts = tuple(start * (n == axis) for n in range(len(x.shape)))
        shape = tuple(size if n == axis else each for n, each in enumerate(x.shape))
        return self.b.emit("place", x, starts=starts, steps=(1,) * len(shape), shape=shape, fill=fill)

    def place(self, x):
        axis = self.axes(x)[0]
        return self.placed(x, axis, self.choose([0, 1, 2]), x.shape[axis] + 2, self.choose([0.0, 0.0, 2.0]))

    def pieces(self, x):
        axis, count = self.axes(x)[0], self.choose([2, 3])
        step = x.shape[axis] + self.choose([0, 0, 1])
        parts = [self.placed(self.like(x.shape), axis, n * step, count * step) for n in range(count)]
        first, *rest = (parts[n] for n in self.rng.permutation(count))
        return sum(rest, first)

    def concat(self, x):
        others = [self.like(x.shape) for _ in range(self.choose([0, 1, 1, 2, 4]))]
        return self.b.emit("concat", x, *others, axis=self.axes(x)[0])

    def gather(self, x):
        ids, axis = self.b.slot("ids", TensorType((4,), "int32")), self.axes(x)[0]
        rows = self.b.emit("take", x, ids, axis=axis)
        return [rows, self.b.emit("scatter_add", self.like(x.shape), ids, rows * 0.5, axis=axis)]

    def matmul(self, x):
        other = self.like((*x.shape[:-2], x.shape[-1], self.choose([1, 3, x.shape[-2]])))
        return x @ other * (1 / math.sqrt(x.shape[-1]))

    def projections(self, x):
        outer, inner = x.shape[:-2], x.shape[-1]
        products = [x @ self.like((*outer, inner, self.choose([2, 3]))) for _ in range(self.choose([2, 3]))]
        first, *rest = (self.b.emit("tanh", y) @ self.fresh((*outer, y.shape[-1], inner)) for y in products)
        return [*products, sum(rest, first)]

    def attention(self, q):
        b, attrs = self.b, {"scale": 0.5, "causal": self.choose([True, False]), "window": 0}
        operands = [b.emit("tanh", q), self.like(q.shape), self.like(q.shape)]
        out, lse = b.emit_all("attention", *operands, **attrs)
        g = self.like(q.shape)
        operands += [g, lse, b.emit("sum", out * g, axes=(3,))]
        dq = b.emit("attention_dq", *operands, **attrs)
        dk, dv = b.emit_all("attention_dkv", *operands, **attrs)
        return [out, dq, dk * 2.0, dv - g, dk + dv]

    def image(self, x):
        where = {"stride": (1, 1), "padding": (1, 1)}
        convolved = self.b.emit(
            "conv2d", x, self.like((2, x.shape[1], 3, 3)), dilation=(1, 1), groups=1, **where
        )
        windows = self.b.emit("windows", convolved, window=(2, 2), fill=0.0, **where)
        return self.b.reshape(self.b.emit("max", windows, axes=(4, 5)), windows.shape[:4])
