"""What the operator table says of axes and work, against each operator's NumPy reference."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops import OPS, Kind, Op, sweeps
from gradkiln.ir.ops.axes import APART, Fate, Role, mixed
from gradkiln.ir.ops.base import one_sweep
from gradkiln.ir.ops.contraction import TO_LAST
from gradkiln.ir.program import read
from gradkiln.ir.state.storage import stored_type
from gradkiln.ir.types import TensorType
from gradkiln.passes.training.autodiff import autodiff

from support.operator_cases import GROUPS, cases
from support.operators import Bench

# A loop or a sweep mixes every axis, which is never wrong.
LEFT_OUT = Kind.MARKER, Kind.COLLECTIVE, Kind.LOOP
COMPUTED = [op.name for op in OPS.values() if op.axes and op.kind not in LEFT_OUT and op not in sweeps.OPS]


class Call(NamedTuple):
    op: Op
    types: list[TensorType]
    attrs: dict

    @property
    def result(self):
        return self.op.infer(*self.types, **self.attrs)

    def __call__(self, arrays):
        with np.errstate(all="ignore"):
            return np.asarray(self.op.reference(*arrays, **self.attrs), "float64")


@functools.cache
def calls(name):
    """Those of the operator cases and their gradients, and those that passes make."""
    if name == "merge":
        return [Call(OPS[name], [TensorType((3, 2, 5), "int32")] * 2, {"count": 7})]
    if name == "unpack":
        attrs = {"shape": (3, 70), "storage": "nf4", "dtype": "float32"}
        return [Call(OPS[name], [stored_type((3, 70), "nf4"), TensorType(())], attrs)]
    found = {repr(v.attrs) + repr(v.args): v for v in _values() if v.op == name}
    plain = [Call(OPS[name], [x.type for x in v.args], v.attrs) for v in found.values()]
    if not name.startswith("conv2d"):
        return plain
    plain += [c._replace(attrs=c.attrs | {"parts": c.types[0].shape[0]}) for c in plain if "parts" in c.attrs]
    return plain + [
        Call(
            op, [TensorType(tuple(x.shape[n] for n in TO_LAST)) for x in types], attrs | {"channels_last": 1}
        )
        for op, types, attrs in plain
    ]


@functools.cache
def _values():
    g = Bench([case for group in GROUPS for case in cases(group, "odd")]).g
    module = lower(g, sizes={}, training=True, outputs=range(len(g.outputs)), loss=0, wrt=list(g.parameters))
    return read(autodiff(module)).values


def draw(random, type):
    if type.dtype == "bool":
        return random.random(type.shape) < 0.7
    return random.integers(0, 3, type.shape) if type.dtype == "int32" else random.uniform(-1, 1, type.shape)


def assert_axes(call, random):
    arrays = [draw(random, type) for type in call.types]
    table, result = call.op.fates(call.result, call.types, call.attrs), call(arrays)
    assert [len(each) for each in table] == [np.ndim(x) for x in arrays]
    places = [(n, axis, fate) for n, each in enumerate(table) for axis, fate in enumerate(each)]

    def shuffled(fate):
        own = [(n, axis) for n, axis, other in places if other == fate]
        (size,) = {arrays[n].shape[axis] for n, axis in own}
        order, changed = random.permutation(size), list(arrays)
        for n, axis in own:
            changed[n] = changed[n].take(order, axis)
        return order, call(changed)

    def reached(n, axis, index, to):
        """The indices of the result's axis that change with one of the operand's."""
        changed = [np.array(x) for x in arrays]
        np.moveaxis(changed[n], axis, 0)[index] = draw(random, call.types[n]).take(index, axis)
        differs = ~np.isclose(call(changed), result, rtol=1e-9, atol=1e-12, equal_nan=True)
        return set(np.nonzero(differs)[to])

    for n, axis, fate in places:
        size = arrays[n].shape[axis]
        index = random.integers(size)
        match fate.role:
            case Role.KEPT:
                assert size == result.shape[fate.to] and reached(n, axis, index, fate.to) <= {index}
                if all(other.role in APART for _, _, other in places if other.to == fate.to):
                    order, found = shuffled(fate)
                    np.testing.assert_allclose(found, result.take(order, fate.to), atol=1e-9)
            case Role.BROADCAST:
                assert size == 1
            case Role.SHIFTED:
                assert len(reached(n, axis, index, fate.to)) <= 1
            case Role.WINDOWED:
                first, last = (reached(n, axis, end, fate.to) for end in (0, size - 1))
                assert not first or not last or (min(first) <= min(last) and max(first) <= max(last))
            case Role.ORDERED:
                assert all(at >= index for at in reached(n, axis, index, fate.to))
            case Role.INDEXED:
                assert any(type.dtype == "int32" for other, type in enumerate(call.types) if other != n)
            case Role.REDUCED:
                np.testing.assert_allclose(shuffled(fate)[1], result, atol=1e-9)
            case Role.REGROUPED:
                np.testing.assert_array_equal(result.ravel(), arrays[n].ravel())


@pytest.mark.parametrize("name", [*COMPUTED, "add", "where"])
def test_axes_go_where_the_table_says(name):
    assert calls(name), f"no operator case makes a {name}"
    random = np.random.default_rng(0)
    for call in calls(name):
        assert_axes(call, random)


@pytest.mark.parametrize("role", [Role.KEPT, Role.SHIFTED, Role.REDUCED, Role.ORDERED, Role.REGROUPED])
def test_a_wrong_role_is_noticed(role):
    def backwards(x):
        return np.cumsum(x[::-1])[::-1]

    op = Op("up", Kind.MOVEMENT, lambda x: x, backwards, axes=lambda y, x: [(Fate(role, 0),)], work=one_sweep)
    with pytest.raises(AssertionError):
        assert_axes(Call(op, [TensorType((99,))], {}), np.random.default_rng(0))


def ones_or_ends(type):
    """With those ends, a grouped product's first group has every row."""
    return np.full(type.shape, 2**30) if type.dtype == "int32" else np.ones(type.shape)


@pytest.mark.parametrize("name", [name for name in COMPUTED if OPS[name].kind is Kind.CONTRACTION])
def test_the_flops_of_a_contraction_are_its_products(name):
    """With ones for operands, the result counts them. Those that fall on padding are made too."""
    for call in calls(name):
        counted = 2 * call([ones_or_ends(type) for type in call.types]).sum()
        flops = call.op.cost(call.result, call.types).flops
        assert flops >= counted if any(call.attrs.get("padding", ())) else flops == counted


@pytest.mark.parametrize("name", [name for name in COMPUTED if OPS[name].kind is Kind.MOVEMENT])
def test_a_movement_reads_what_it_delivers(name):
    random = np.random.default_rng(0)
    for call in calls(name):
        arrays = [draw(random, type) for type in call.types]
        if call.types[0].dtype == "float32":
            delivered = np.isin(call(arrays), arrays[0]).sum()
            assert (
                delivered
                <= call.op.cost(call.result, call.types).reads[0]
                <= max(call.result.size, call.types[0].size)
            )


@pytest.mark.parametrize("kind", [Kind.MOVEMENT, Kind.REDUCE, Kind.CONTRACTION, Kind.SCATTER])
@pytest.mark.parametrize("stated", [{}, {"axes": mixed}, {"work": one_sweep}])
def test_only_a_pointwise_operator_may_leave_them_out(kind, stated):
    with pytest.raises(TypeError, match="new must state its `axes` and its `work`"):
        Op("new", kind, lambda x: x, lambda x: x, **stated)
