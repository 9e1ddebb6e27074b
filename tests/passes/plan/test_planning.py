import dataclasses

import numpy as np
import pytest

from gradkiln.ir import reference
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import Builder, kernel_of
from gradkiln.ir.support.errors import DeviceError
from gradkiln.ir.types import Constant, TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.plan import memory

from support.plans import BRANCHING, SERIAL, execute, plan_of

both = pytest.mark.parametrize("spec", [SERIAL, BRANCHING], ids=["serial", "branching"])


def call(b, body, *args):
    """One kernel, of whatever `body(builder, *operands)` emits."""
    inner = Builder()
    inputs = [inner.slot(str(n), arg.type) for n, arg in enumerate(args)]
    made = body(inner, *inputs)
    kernel = kernel_of(inputs, inner.values[len(inputs) :], made if isinstance(made, tuple) else [made])
    outputs = b.call(kernel, args)
    return outputs if isinstance(made, tuple) else outputs[0]


def flip(b, x):
    return b.emit("transpose", x, axes=(1, 0))


def check(b, results, spec, runs=4):
    module = b.finish(results)
    program = verify(module, Stage.FUSED, "the test")
    rng = np.random.default_rng(0)
    slots = {name: rng.normal(0, 0.3, x.shape).astype("float32") for name, x in program.slots.items()}
    expected = {**slots, **reference.run(module, slots)}
    plan, launches = plan_of(module, spec)
    assert len(set(launches)) == len(launches)
    assert all(size <= spec.max_buffer_bytes for size in plan.arenas)
    assert all(buffer.offset % spec.alignment == 0 for buffer in plan.buffers)
    for _ in range(runs):
        got = execute(plan, launches, slots, rng)
        for name, value in expected.items():
            np.testing.assert_allclose(got[name], value, rtol=1e-3, atol=1e-4, err_msg=name)
    return plan, launches


def mlp_step(widths, batch=8):
    """A fused SGD step, with every weight's update written before the kernel that must still read it."""
    b, results = Builder(), {}
    hidden = [b.slot("x", TensorType((batch, widths[0])))]
    weights = [b.slot(f"w{n}", TensorType(widths[n : n + 2])) for n in range(len(widths) - 1)]
    biases = [b.slot(f"b{n}", TensorType((1, w.shape[1]))) for n, w in enumerate(weights)]
    for w, bias in zip(weights, biases, strict=True):
        hidden.append(call(b, lambda k, x, w, bias: k.emit("tanh", x @ w + bias), hidden[-1], w, bias))
    g = hidden.pop()
    results["loss"] = call(b, lambda k, y: k.emit("sum", y * y, axes=(0, 1)), g)
    results["step"] = call(b, lambda k, step: step + 1, b.slot("step", TensorType(())))
    for n in reversed(range(len(weights))):
        results[f"w{n}"] = call(b, lambda k, w, x, g: w - flip(k, x) @ g * 0.5, weights[n], hidden[n], g)
        results[f"b{n}"] = call(b, lambda k, bias, g: bias - k.emit("sum", g, axes=(0,)), biases[n], g)
        if n:
            g = call(b, lambda k, g, w, h: g @ flip(k, w) * (1 - h * h), g, weights[n], hidden[n])
    return b, results


def depths(plan):
    found = []
    for earlier in plan.dependencies():
        found.append(1 + max((found[n] for n in earlier), default=0))
    return found


def test_updates_ride_along_with_the_chain():
    plan, _ = check(*mlp_step((20, 9, 9, 9, 20)), SERIAL)
    assert len(plan.dispatches) == 8


def test_the_chain_runs_alone_and_no_branch_outlasts_it():
    plan, launches = check(*mlp_step((20, 9, 9, 9, 20)), BRANCHING)
    assert len(plan.dispatches) == 12
    assert max(depths(plan)) == 8
    for dispatch in plan.dispatches:
        if any(plan.buffers[n].slot is None for n in dispatch.writes):
            assert len(launches[dispatch.kernel]) == 1


@both
def test_joining_can_be_switched_off(spec):
    b, results = mlp_step((5, 6, 7))
    plan, launches = plan_of(b.finish(results), spec, disabled=("join",))
    assert len(plan.dispatches) == 9 and all(len(launch) == 1 for launch in launches)


@both
def test_repeated_layers_share_their_launches(spec):
    counts = []
    for layers in (24, 60):
        b, results = mlp_step((16,) * layers)
        counts.append(len(plan_of(b.finish(results), spec)[1]))
    assert counts[0] == counts[1] <= 9


@both
@pytest.mark.parametrize("count", [2, 3, 7])
def test_slots_that_trade_places_need_one_copy(spec, count):
    b = Builder()
    slots = [b.slot(f"s{n}", TensorType((3, 5))) for n in range(count)]
    results = {f"s{n}": call(b, lambda k, x: x * 2, slots[n - 1]) for n in range(count)}
    plan, launches = check(b, results, spec)
    assert sum(len(launches[dispatch.kernel]) for dispatch in plan.dispatches) == count + 1


@both
def test_a_weight_read_after_its_update_is_the_old_one(spec):
    b = Builder()
    w = b.slot("w", TensorType((4, 4)))
    new = call(b, lambda k, w: w + 1, w)
    check(b, {"w": new, "out": call(b, lambda k, old, new: old @ new, w, new)}, spec)


@both
def test_a_kernel_that_moves_its_own_slot_goes_through_scratch(spec):
    b = Builder()
    w, v = (b.slot(name, TensorType((4, 4))) for name in "wv")
    plan, _ = check(b, {"w": call(b, flip, w), "v": call(b, lambda k, v: v * 3, v)}, spec)
    assert sum(buffer.slot is None for buffer in plan.buffers) == 1


def random_program(seed):
    rng, b = np.random.default_rng(seed), Builder()
    sizes = [3, 6, 11]
    slots = {f"s{n}": b.slot(f"s{n}", TensorType((sizes[n % 3],) * 2)) for n in range(12)}
    pool = [*slots.values(), *(b.emit("constant", data=Constant(np.eye(n, dtype="float32"))) for n in sizes)]
    bodies = [
        lambda k, x, y: k.emit("tanh", x + y),
        lambda k, x, y: k.emit("tanh", x @ y),
        lambda k, x, y: flip(k, x) - y * 0.5,
        lambda k, x, y: (x * 0.5 - y, k.emit("sin", y)),
        lambda k, x, y: x - k.emit("max", y, axes=(1,)) * 0.3,
    ]
    for _ in range(70):
        x = pool[-1 - min(rng.geometric(0.15) - 1, len(pool) - 1)] if rng.random() < 0.7 else rng.choice(pool)
        made = call(b, rng.choice(bodies), x, rng.choice([y for y in pool if y.type == x.type]))
        pool += made if isinstance(made, list) else [made]
    results = {}
    for value in rng.permutation(pool[15:]):
        free = [name for name, slot in slots.items() if slot.type == value.type and name not in results]
        if free:
            results[free[0]] = value
        elif not any(value in other.args for other in pool):
            results[f"out{len(results)}"] = value
    return b, results


@both
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_in_tiny_arenas(spec, seed):
    spec = dataclasses.replace(spec, max_buffer_bytes=1000, max_operands=9, launch_us=seed % 2)
    plan, _ = check(*random_program(seed), spec, runs=2)
    assert len(plan.arenas) > 1
    assert all(len(dispatch.operands) <= 9 for dispatch in plan.dispatches)


def below_the_top(k, x):
    return x - k.emit("max", x, axes=(1,))


def across_the_rows(k, x):
    return x - k.emit("max", flip(k, x), axes=(1,))


@both
@pytest.mark.parametrize(
    ("body", "buffers"), [(lambda k, x: x * 2, 1), (flip, 2), (below_the_top, 1), (across_the_rows, 2)]
)
def test_a_chain_reuses_its_memory(spec, body, buffers):
    b = Builder()
    x = b.slot("x", TensorType((8, 8)))
    for _ in range(30):
        x = call(b, body, x)
    assert check(b, {"out": x}, spec, runs=1)[0].arenas == (256 * buffers,)


@both
def test_large_chains_are_not_interleaved(spec):
    b, results, type = Builder(), {}, TensorType((2048, 2048))
    for chain in range(12):
        x = b.slot(f"x{chain}", type)
        for _ in range(40):
            x = call(b, flip, x)
        results[f"out{chain}"] = x
    assert sum(plan_of(b.finish(results), spec)[0].arenas) <= 8 * type.nbytes


@both
def test_a_deep_step_keeps_little_more_than_its_activations(spec):
    b, results = mlp_step((1024,) * 41, batch=2048)
    assert sum(plan_of(b.finish(results), spec)[0].arenas) <= 44 * 2048 * 1024 * 4


def test_attention_and_large_kernels_are_never_joined():
    b = Builder()
    big, q = b.slot("big", TensorType((512, 512))), b.slot("q", TensorType((1, 1, 4, 4)))
    results = {
        "product": call(b, lambda k, x: x @ x, big),
        "attended": call(b, lambda k, q: k.emit("attention", q, q, q, scale=1.0, causal=False, window=0), q),
        **{f"small{n}": call(b, lambda k, q, n=n: q + n, q) for n in range(11)},
    }
    _, launches = plan_of(b.finish(results), SERIAL)
    assert sorted(map(len, launches)) == [1, 1, 3, 8]
    assert all(kernel.kind is Kind.POINTWISE for launch in launches if len(launch) > 1 for kernel in launch)


@pytest.mark.parametrize(("size", "named"), [(300, "'x'"), (20, "an intermediate tensor")])
def test_a_tensor_beyond_the_device_is_refused(size, named):
    b = Builder()
    wide = call(b, lambda k, x: k.broadcast_to(x, (20, size)), b.slot("x", TensorType((size,))))
    module = b.finish({"out": call(b, lambda k, x: k.emit("sum", x, axes=(0, 1)), wide)})
    with pytest.raises(DeviceError, match=f"{named} of float32.* allows 1,000"):
        plan_of(module, dataclasses.replace(SERIAL, max_buffer_bytes=1000))


@both
@pytest.mark.parametrize("from_scratch", [False, True])
def test_what_makes_much_from_little_waits_for_its_reader(spec, from_scratch):
    b, type = Builder(), TensorType((2048, 2048))
    row = b.slot("row", TensorType((1, 2048)))
    row = call(b, lambda k, x: x * 2, row) if from_scratch else row
    wide, x = call(b, lambda k, x: k.broadcast_to(x, type.shape), row), b.slot("x", type)
    for _ in range(20):
        x = call(b, flip, x)
    plan, _ = plan_of(b.finish({"out": call(b, lambda k, x, y: x + y, x, wide)}), spec)
    assert any(("broadcast_to",) in dispatch.operators for dispatch in plan.dispatches[-3:])


def test_gaps_between_large_tensors_are_closed():
    b = Builder()
    x = b.slot("x", TensorType((1024, 2048)))
    for rows in range(2048, 12288, 1024):
        x = call(b, lambda k, x, rows=rows: k.pad(x, (rows, 2048), 0.0), x)
    module = b.finish({"out": call(b, lambda k, x: k.emit("sum", x, axes=(0,)), x)})
    assert plan_of(module, SERIAL)[0].arenas == ((10240 + 11264) * 2048 * 4,)


@both
@pytest.mark.parametrize("seed", range(4))
def test_random_programs_packed_again(spec, seed, monkeypatch):
    monkeypatch.setattr(memory, "LEAST_SAVED_BYTES", -(2**20))
    monkeypatch.setattr(memory, "LEAST_SAVED_SHARE", -1)
    monkeypatch.setattr(memory, "FILLING_LAUNCHES", 32 * (seed % 2))
    check(*random_program(seed), spec, runs=2)
