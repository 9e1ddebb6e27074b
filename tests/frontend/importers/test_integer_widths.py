"""Imported integers of 8 to 64 bits give PyTorch's results, and cost nothing where they fit in 32."""

import itertools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops import words
from gradkiln.ir.program import read
from gradkiln.ir.state import slots

torch = pytest.importorskip("torch")

SMALL = [torch.int8, torch.uint8, torch.int16]
POWERS = [0, 15, 24, 31, 32, 47, 53, 62]
EDGES = sorted(
    {sign * (2**n + d) for n in POWERS for d in (-1, 0, 1) for sign in (1, -1)} | {2**63 - 1, -(2**63)}
)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, x, **keywords):
    return gk.from_torch(Calls(function), x, named_sizes={}, **keywords)


def assert_same(function, x, device):
    """`function` gives a list."""
    found = gk.build_inference_session(imported(function, x), device=device).run({"x": x})
    for n, (ours, theirs) in enumerate(zip(found, function(x), strict=True)):
        np.testing.assert_array_equal(ours, theirs.numpy(), f"result {n}")
        assert theirs.dtype is torch.int64 or ours.dtype == theirs.numpy().dtype


def of_any_size(count, seed=0):
    rng = np.random.default_rng(seed)
    return torch.tensor(rng.integers(-(2**63), 2**63, count) >> rng.integers(64, size=count))


def pairs():
    edges = torch.tensor(list(itertools.product(EDGES, EDGES))).T
    return torch.cat([edges, of_any_size(4002).view(2, -1)], 1)


def divisible(x):
    """PyTorch itself traps on the one quotient that overflows."""
    return x[:, (x[1] != 0) & ((x[1] != -1) | (x[0] != torch.iinfo(x.dtype).min))].contiguous()


def arithmetic(x):
    a, b = x[0], x[1]
    ordered = [a < b, a >= b, a == b, torch.maximum(a, b), torch.where(a > 5, a, b), a.clamp(-9, 100)]
    return [a + b, a - b, a * b, -a, a.abs(), a**3, a & b, a | b, a ^ b, ~a, *ordered]


def divisions(x):
    a, b = x[0], x[1]
    return [a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a % 109, a // -7]


def shifts(x):
    a, count = x[0], x[1] % 67 - 1
    return [a << count, a >> count, a << 5, a >> 3, 1 << count]


@pytest.mark.parametrize("function", [arithmetic, divisions, shifts])
def test_64_bits(device, function):
    assert_same(function, divisible(pairs()), device)


@pytest.mark.parametrize("function", [arithmetic, divisions])
def test_results_of_32_bit_inputs_grow(any_device, function):
    assert_same(function, divisible(pairs().int()).long(), any_device)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
def test_narrow_integers_wrap(any_device, dtype):
    def everything(x):
        return [
            *arithmetic(x),
            *divisions(x),
            *shifts(x),
            x < 300,
            x * x < 0,
            x.abs() < 0,
            x.sum(1),
            x.sum(1, dtype=dtype),
            x / 2,
        ]

    assert_same(everything, divisible(pairs()[:, ::7].to(dtype)), any_device)


def test_casts(device):
    def casts(x):
        floats = (x >> 1).float()
        narrow = [x.to(dtype) for dtype in (*SMALL, torch.int32, torch.bool)]
        # A product has the same bits on every device, which a quotient on Vulkan has not.
        return [x.float(), *narrow, x.int().long() * 3, floats.long(), (floats * 0.37).long()]

    ties = torch.tensor([2**n + 2 ** (n - 24) + d for n in range(25, 63) for d in (-1, 0, 1)])
    assert_same(casts, torch.cat([torch.tensor(EDGES), ties, -ties, of_any_size(999)]), device)


def test_reductions_and_movement(device):
    def moves(x):
        padded = torch.nn.functional.pad(x, (1, 2), value=-3)
        moved = [x.T[1:].flip(0), torch.cat([x, (x > 0).long()]), padded, x[torch.tensor([4, 0])], x[0, 0]]
        return [x.sum(), x.sum(0), x.cumsum(1), x.amax(1), x.amin(0), x.argmax(1), x[:, :3].prod(1), *moved]

    assert_same(moves, of_any_size(5 * 37).view(5, 37), device)


def test_running_products_and_scatters(any_device):
    def running(x):
        places = torch.tensor([2, 0, 2, 2, 1, 0, 2])
        scattered = [x[:3].scatter_reduce(0, places, x, how) for how in ("sum", "prod", "amax")]
        return [x.cumprod(0), x.cummin(0)[0], x.gather(0, places), x[:3].index_add(0, places, x), *scattered]

    assert_same(running, of_any_size(7) | 1, any_device)


def test_an_operator_with_no_long_form_says_so(any_device):
    x = torch.tensor([3, -1, 2])
    session = gk.build_inference_session(imported(lambda x: (x * x).sort()[0], x), device=any_device)
    assert session.run({"x": x})[0].tolist() == [1, 4, 9]
    with pytest.raises(gk.InputError, match=r"sort.* takes only integers that fit in 32 bits"):
        session.run({"x": x << 20})


def test_constants_and_powers(any_device):
    def constants(x):
        table = torch.tensor([2**20, 1, -7]) * 2**20 + (torch.tensor([3, 5, 7]) << 40) // 11
        return [x + table, (x * 0x2545F4914F6CDD1D) >> 33, 3**x, torch.tensor([3e9, 1, -2]).long() - x, table]

    assert_same(constants, torch.tensor([39, 2, 70]), any_device)


def test_an_input_has_64_bits_if_its_example_or_a_keyword_says(any_device):
    x = torch.tensor([3, -1])
    with pytest.raises(gk.InputError, match=r"does not fit in int32.*int64_inputs"):
        gk.build_inference_session(imported(torch.neg, x), device=any_device).run({"x": x << 40})
    g = imported(torch.neg, x, int64_inputs=["x"])
    assert gk.build_inference_session(g, device=any_device).run({"x": x << 40})[0][0] == -3 << 40
    with pytest.raises(gk.InputError, match=r"int64_inputs needs names .*\['x'\]"):
        imported(torch.neg, x, int64_inputs=["y"])


def test_a_graph_goes_on_from_such_an_output(any_device):
    g = imported(lambda x: x * x, torch.ones(2, dtype=torch.long))
    square = g.outputs[0]
    g.set_outputs([g.cast(square, "float32"), square + 1])
    session = gk.build_inference_session(g, device=any_device)
    assert session.run({"x": [2**20, 3]}, outputs=[0])[0].tolist() == [2.0**40, 9]
    assert session.run({"x": [4, 3]})[1].tolist() == [17, 10]
    with pytest.raises(gk.InputError, match=r"aten.mul.* needs more than 32 bits"):
        session.run({"x": [2**20, 3]})


@pytest.mark.parametrize(("dtype", "limit"), [(torch.long, 2.0**63), (torch.int32, 2.0**31)])
def test_a_float_that_no_integer_equals_is_an_error(any_device, dtype, limit):
    session = gk.build_inference_session(imported(lambda x: x.to(dtype), torch.ones(1)), device=any_device)
    assert session.run({"x": [-limit]})[0] == -limit
    for bad in (limit, -limit * 1.001, np.nan):
        with pytest.raises(gk.InputError, match="NaN or does not fit"):
            session.run({"x": [bad]})


def test_a_branch_that_is_discarded_may_overflow(any_device):
    """Relative position buckets take the logarithm of zero."""
    buckets = lambda x: [torch.where(x < 4, x, (4 + x.float().log().long()).clamp(max=7))]  # noqa: E731
    assert_same(buckets, torch.tensor([0, 3, 9, 900]), any_device)


def operators_in(g, **keywords):
    program = read(lower(g, training=False, outputs=[0], **{"sizes": {}} | keywords))
    return {value.op for value in program.values} | program.results.keys()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.arange(2000) * 3 - (x[0] > 0).long(),
        lambda x: (x % 1009) * 128256 + x // 1024,
        lambda x: (x != 0).cumsum(0).int() - 1,
        lambda x: x.clamp(-9, 9) ** 3,
        lambda x: x.float().floor(),
        lambda x: x % x.clamp(min=1) + 0.5,
    ],
)
def test_what_is_known_to_fit_costs_nothing(function):
    g = imported(function, torch.ones(5, dtype=torch.long))
    assert operators_in(g).isdisjoint({slots.FAULT, *(op.name for op in words.OPS)})
    assert g.outputs[0].dtype != "int64" and g.inputs["x"].dtype == "int32"


def test_a_range_is_known_at_each_size():
    g = gk.from_torch(Calls(lambda x: x * (torch.arange(x.shape[0]) * 2**20)), torch.ones(5))
    assert "mul_high" not in operators_in(g, sizes={"batch": 2048})
    assert "mul_high" in operators_in(g, sizes={"batch": 2049})
    assert slots.FAULT in operators_in(g, sizes={"batch": 2048}, among_ranks=True)


class Bigrams(torch.nn.Module):
    def __init__(self, rows=1009):
        super().__init__()
        self.table = torch.nn.Embedding(rows, 4)

    def forward(self, ids):
        return self.table((ids[:, :-1] * 128256 + ids[:, 1:]) % 1009)


def test_a_hash_trains_pytorchs_rows(device):
    torch.manual_seed(0)
    model, ids = Bigrams(), torch.randint(128256, [4, 33])
    g = gk.from_torch(model, ids)
    g.set_outputs([g.sum(g.outputs[0])])
    session = gk.build_session(g, device=device)
    session.set_optimizer(gk.Optimizer.sgd(1.0))
    session.step({"ids": ids})
    model(ids).sum().backward()
    weight = model.table.weight
    np.testing.assert_allclose(session.read_param("table.weight"), (weight - weight.grad).detach(), 1e-6)


def test_an_id_is_checked_in_all_its_bits(any_device):
    table, x = torch.arange(5.0), torch.tensor([0, 2])
    session = gk.build_inference_session(imported(lambda x: table[x * x], x), device=any_device)
    assert session.run({"x": x})[0].tolist() == [0, 4]
    with pytest.raises(gk.InputError, match="out of range"):
        session.run({"x": [0, 2**16]})


@pytest.mark.parametrize(("dtype", "scale"), [(torch.long, 1), (torch.long, 2**32), (torch.int32, 1)])
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.fmod])
def test_a_divisor_of_zero_is_an_error(any_device, divide, dtype, scale):
    x = torch.tensor([7, -9, 2], dtype=dtype) * scale
    session = gk.build_inference_session(imported(lambda x: divide(x[:2], x[2]), x), device=any_device)
    with pytest.raises(gk.InputError, match="divides an integer by zero"):
        session.run({"x": [7, -9, 0]})
    np.testing.assert_array_equal(session.run({"x": x})[0], divide(x[:2], x[2]))


def test_onnx(any_device, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["": 18]>
        g (int64[3] x, uint8[3] u) => (int64[3] hash, uint8[3] bits, int64[3] mixed, int8[3] low) {
            prime = Constant<value = int64 {1000000000039}>()
            three = Constant<value = uint8 {3}>()
            square = Mul(x, x)
            hash = Mod(square, prime)
            twice = Add(u, u)
            shifted = BitShift<direction = "RIGHT">(twice, three)
            bits = BitwiseNot(shifted)
            word = Cast<to = 6>(x)
            wrapped = Mul(word, word)
            long = Cast<to = 7>(wrapped)
            mixed = Mul(long, long)
            low = Cast<to = 3>(x)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    g = gk.load_onnx(tmp_path / "m.onnx", int64_inputs=["x"])
    x, u = np.array([2**40 + 200, -46341, 7]), np.array([200, 3, 127], "uint8")
    wanted = (
        x * x % 1000000000039,
        ~((u + u) >> 3),
        (x.astype("int32") ** 2).astype("int64") ** 2,
        x.astype("int8"),
    )
    for ours, theirs in zip(
        gk.build_inference_session(g, device=any_device).run({"x": x, "u": u}), wanted, strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)
