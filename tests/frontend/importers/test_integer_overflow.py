"""Imported 64-bit arithmetic gives PyTorch's result, or an error where it outgrows 32 bits."""

import itertools
import operator

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state import slots

torch = pytest.importorskip("torch")

LOW, HIGH = -(2**31), 2**31 - 1
EDGES = [LOW, LOW + 1, -65536, -46341, -2, -1, 0, 1, 2, 32768, 46340, 46341, 2**30, HIGH]


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, x):
    return gk.from_torch(Calls(function), x, named_sizes={})


def assert_right_or_refused(function, rows, device, dtype=torch.long):
    session = gk.build_inference_session(
        imported(function, torch.ones(len(rows[0]), dtype=dtype)), device=device
    )
    refused = 0
    for row in rows:
        x = torch.tensor(row, dtype=dtype)
        wanted = function(x).numpy()
        if wanted.min() >= LOW and wanted.max() <= HIGH:
            np.testing.assert_array_equal(session.run({"x": x})[0], wanted, str(row))
        else:
            refused += 1
            with pytest.raises(gk.InputError, match="32 bits"):
                session.run({"x": x})
    return refused


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.floordiv])
def test_two_operands_at_the_edges(device, op):
    pairs = [pair for pair in itertools.product(EDGES, EDGES) if pair[1] or op is not operator.floordiv]
    assert assert_right_or_refused(lambda x: op(x[0], x[1]), pairs, device)


def test_remainders_always_fit(any_device):
    pairs = [pair for pair in itertools.product(EDGES, EDGES) if pair[1]]
    both = lambda x: torch.stack([x[0] % x[1], torch.fmod(x[0], x[1])])  # noqa: E731
    assert not assert_right_or_refused(both, pairs, any_device)


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (torch.neg, [[LOW], [LOW + 1]]),
        (torch.abs, [[LOW], [LOW + 1]]),
        (lambda x: x**3, [[1290], [1291], [-1290], [-1291]]),
        (
            lambda x: x[0] ** x[1],
            [[2, 30], [2, 31], [-2, 31], [HIGH, 1], [LOW, 0], [-1, 99], [7, -1], [3, 20]],
        ),
        (torch.sum, [[HIGH - 1, 1, 0], [HIGH, 1, 0], [HIGH, HIGH, LOW], [LOW, -1, 0], [HIGH, HIGH, 2]]),
        (lambda x: x.cumsum(0), [[HIGH, -1, 1], [HIGH, 1, -1], [LOW, 0, -1], [HIGH, HIGH, HIGH]]),
        (torch.prod, [[65536, 2, -16384], [65536, 2, 16384]]),
        (lambda x: torch.where(x < 9, x * 2**20, 0)[1:], [[-(2**20), 2**20, 3], [0, -(2**20), 3]]),
    ],
)
def test_other_operators(any_device, function, rows):
    assert assert_right_or_refused(function, rows, any_device)


def test_casts_of_floats(device):
    rows = [[2.0**31 - 128], [2.0**31], [-(2.0**31)], [-(2.0**31) - 256], [-2.5], [3e12], [np.nan]]
    assert assert_right_or_refused(lambda x: x.long(), rows, device, torch.float32) == 4


def test_a_huge_constant_or_input_is_refused(any_device):
    x = torch.ones(2, dtype=torch.long)
    with pytest.raises(gk.GraphError, match="fit int32"):
        imported(lambda x: x + torch.tensor([2**20, 1]) * 2**20, x)
    session = gk.build_inference_session(
        imported(lambda x: x + torch.tensor([3e9, 1]).long(), x), device=any_device
    )
    with pytest.raises(gk.InputError, match="32 bits"):
        session.run({"x": x})
    with pytest.raises(gk.InputError, match="does not fit"):
        session.run({"x": x * 2**40})


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x: x << 40, "shift"), (lambda x: (x.to(torch.uint8) + 200).long(), "uint8")],
)
def test_shifts_and_narrow_integers_are_refused_by_name(function, cause):
    with pytest.raises(gk.GraphError, match=cause):
        imported(function, torch.ones(2, dtype=torch.long))


def test_int32_wraps_as_in_pytorch(any_device):
    assert not assert_right_or_refused(lambda x: x * 128256, [[100_000, 3]], any_device, torch.int32)


def test_a_branch_that_is_discarded_may_overflow(any_device):
    """Relative position buckets take the logarithm of zero."""
    buckets = lambda x: torch.where(x < 4, x, (4 + x.float().log().long()).clamp(max=7))  # noqa: E731
    assert not assert_right_or_refused(buckets, [[0, 3, 9, 900]], any_device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.arange(2000) * 3 - (x[0] > 0).long(),
        lambda x: (x % 1009) * 128256 + x // 1024,
        lambda x: (x != 0).cumsum(0) - 1,
        lambda x: x.clamp(-9, 9) ** 3,
        lambda x: x.float().floor(),
    ],
)
def test_what_is_known_to_fit_is_not_checked(function):
    g = imported(function, torch.ones(5, dtype=torch.long))
    assert slots.FAULT not in read(lower(g, sizes={}, training=False, outputs=[0])).results


def test_a_range_is_known_at_each_size_but_ranks_all_have_a_fault_code():
    x = torch.ones(5)
    g = gk.from_torch(Calls(lambda x: x * (torch.arange(x.shape[0]) * 2**20)), x)
    for batch, ranks, faults in [(2048, False, False), (2049, False, True), (2048, True, True)]:
        module = lower(g, sizes={"batch": batch}, training=True, outputs=[0], among_ranks=ranks)
        assert (slots.FAULT in read(module).results) == faults


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(1009, 4)

    def forward(self, ids):
        return self.table((ids[:, :-1] * 128256 + ids[:, 1:]) % 1009)


def test_a_hash_names_its_line_also_in_a_module(any_device, tmp_path):
    torch.manual_seed(0)
    model, small = Bigrams(), torch.randint(16000, [2, 5])
    session = gk.build_inference_session(gk.from_torch(model, small, named_sizes={}), device=any_device)
    gk.export(session, tmp_path / "m.gkm")
    for run, place in [
        (session.run, r"\* 128256"),
        (gk.load(tmp_path / "m.gkm", device=any_device).run, ""),
    ]:
        with pytest.raises(gk.InputError, match=rf"(?s)aten.mul.*32 bits.*{place}"):
            run({"ids": small + 100_000})
        np.testing.assert_array_equal(run({"ids": small})[0], model(small).detach())


def test_a_step_that_overflows_trains_nothing(any_device):
    ids = torch.full([2, 5], 100_000)
    g = gk.from_torch(Bigrams(), ids, named_sizes={})
    g.set_outputs([g.mean(g.outputs[0])])
    session = gk.build_session(g, device=any_device)
    session.set_optimizer(gk.Optimizer.sgd(1.0))
    before = session.read_param("table.weight")
    with pytest.raises(gk.InputError, match="32 bits"):
        session.step({"ids": ids})
        session.wait()
    np.testing.assert_array_equal(session.read_param("table.weight"), before)


def test_onnx(any_device, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 9, opset_import: ["": 18]> g (int64[2] x) => (int64[2] y) { y = Mul(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    session = gk.build_inference_session(gk.load_onnx(tmp_path / "m.onnx"), device=any_device)
    with pytest.raises(gk.InputError, match=r"Mul 'y'.*32 bits"):
        session.run({"x": [46341, 1]})
    np.testing.assert_array_equal(session.run({"x": [46340, -3]})[0], [46340**2, 9])


@pytest.mark.parametrize(
    ("divide", "dtype"),
    [(operator.floordiv, torch.long), (operator.mod, torch.int32), (torch.fmod, torch.long)],
)
def test_a_divisor_of_zero_is_an_error(device, divide, dtype):
    x = torch.tensor([7, -9, 2], dtype=dtype)
    session = gk.build_inference_session(imported(lambda x: divide(x[:2], x[2]), x), device=device)
    with pytest.raises(gk.InputError, match="divides an integer by zero"):
        session.run({"x": [7, -9, 0]})
    np.testing.assert_array_equal(session.run({"x": x})[0], divide(x[:2], x[2]))


def test_a_divisor_that_cannot_be_zero_is_not_checked():
    g = imported(lambda x: x % x.clamp(min=1) + 0.5, torch.ones(3, dtype=torch.long))
    assert slots.FAULT not in read(lower(g, sizes={}, training=False, outputs=[0])).results
