"""What eager PyTorch is no measure of: the back end's random draws, and what it refuses."""

import tomllib
from importlib import metadata

import pytest

torch = pytest.importorskip("torch")

import gradkiln as gk
from gradkiln.train.pytorch.backend import backend

from support.compiled_cases import compiled, leaf
from support.paths import ROOT


@pytest.fixture(autouse=True)
def fresh(need):
    need("cpu")
    torch.compiler.reset()


def test_the_entry_point_names_the_back_end():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert metadata.EntryPoint("gradkiln", points["torch_dynamo_backends"]["gradkiln"], "").load() is backend


def test_dropout_is_fresh_in_each_call_the_same_backwards_and_decided_by_the_seed():
    x, drop = leaf(1001), compiled(lambda x: torch.nn.functional.dropout(x, 0.25))
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    again = torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
    assert not torch.equal(first, second) and 0.2 < (first == 0).float().mean() < 0.3
    for y in (first, again, second):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) / 0.75)
    torch.manual_seed(1)
    assert torch.equal(drop(x), first)


def test_what_autograd_cannot_be_given_is_an_error():
    x, run = leaf(3), compiled(lambda x: x.sin().sum())
    with pytest.raises(gk.GradientError, match="no double backward"):
        torch.autograd.grad(run(x), x, create_graph=True)
    y = run(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    y = run(x)
    x.data = x.data.bfloat16()
    with pytest.raises(gk.GradientError, match="another size, dtype or device"):
        y.backward()


def test_an_offset_in_an_inputs_storage_is_right_or_refused():
    x, run = torch.arange(10.0), compiled(lambda x: x.as_strided((2,), (1,), 3) * 2)
    assert run(x[:8]).tolist() == [6, 8]
    with pytest.raises(gk.GraphError, match="does not start its storage"):
        run(x[2:])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_id_out_of_range_is_an_error_of_that_call_alone(dtype):
    table, look_up = torch.randn(5, 3), compiled(lambda ids, table: torch.nn.functional.embedding(ids, table))
    for bad in (5, -1, torch.iinfo(dtype).min):
        with pytest.raises(gk.InputError, match="out of range"):
            look_up(torch.tensor([1, bad], dtype=dtype), table)
    assert torch.equal(look_up(torch.tensor([1, 4], dtype=dtype), table), table[[1, 4]])


def test_a_changed_input_may_not_overlap_another():
    x, run = torch.ones(6), compiled(lambda a, b: a.add_(1) * b)
    assert run(x[:3], x[3:]).tolist() == [2, 2, 2]
    with pytest.raises(gk.InputError, match="shares memory"):
        run(x[:3], x[2:5])
    assert x.tolist() == [2, 2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.fft.fft(x).abs(), r"complex tensors are not supported(.|\n)*torch\.fft\.fft\(x\)"),
        (lambda x: x.double().sin(), "float64 is not supported"),
    ],
)
def test_what_cannot_be_compiled_is_named_and_never_run_eagerly(function, cause):
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(gk.GraphError, match=cause):
        compiled(function)(leaf(4))
    assert torch.is_grad_enabled()


def test_the_modes_of_another_back_end_are_refused():
    with pytest.raises(Exception, match="takes no mode or options"):
        compiled(torch.sin, mode="max-autotune")(leaf(4))
