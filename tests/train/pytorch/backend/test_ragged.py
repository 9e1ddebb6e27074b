"""Sizes that keep changing share plans, whatever lies in the memory beyond them."""

import logging

import pytest

torch = pytest.importorskip("torch")

from gradkiln.train.pytorch import sizes
from gradkiln.train.pytorch.backend.compiled import Passes

from support.compiled_cases import check, leaf

F = torch.nn.functional


@pytest.fixture
def plans(monkeypatch, place):
    """The bounds that each is built for. Meanwhile new tensors start as NaN, or as the largest integer."""
    built, build = [], Passes.__init__

    def noting(passes, region, bounds):
        built.append(tuple(bounds.values()))
        build(passes, region, bounds)

    monkeypatch.setattr(Passes, "__init__", noting)
    torch.use_deterministic_algorithms(True)
    yield built
    torch.use_deterministic_algorithms(False)


def on_lengths(function, lengths, **keywords):
    def script(compile):
        run, given = compile(function, **keywords), [torch.randn(length) for length in lengths]
        return [run(x) for x in given], given

    return script


def test_results_and_gradients_have_their_true_sizes(plans, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_EXACT", 0)

    def function(x, ids, table):
        y = (x * table[ids]).softmax(1) / x.shape[1] ** 0.5
        longs = F.pad(ids.long() * 2**33 - 1, (0, 1), value=-100)
        return y[:, 1:].transpose(0, 1), y[:, -1] * x.mean(1), longs, x[:, 2:], x.shape[1] * 2

    def script(compile):
        run, table, seen = compile(function), leaf(7, 3), []
        for length in (11, 16, 9):
            x, ids = leaf(2, length, 3), torch.randint(7, (2, 20), dtype=torch.int32)[:, :length]
            for each in (x, ids):
                torch._dynamo.maybe_mark_dynamic(each, 1)
            seen.append((x, run(x, ids, table)))
        # Each backward pass comes after a forward pass at another size.
        return [
            (found, torch.autograd.grad(found[0].square().sum() + found[1].sum(), (x, table)))
            for x, found in seen
        ]

    check(script)
    assert [set(each) for each in plans] == [{16}]


@pytest.mark.parametrize(("bounds", "wanted"), [("auto", [(), (), (8,)]), ("exact", [()] * 4)])
def test_a_size_has_exact_plans_until_its_third_value(bounds, wanted, plans):
    keywords = {"dynamic": True, "options": {"bounds": bounds}}
    check(on_lengths(lambda x: x.sub_(x.mean()).flip(0), (6, 3, 6, 7, 5), **keywords))
    assert plans == wanted


def test_what_cannot_be_bounded_gets_exact_plans_and_the_log_says_why(plans, caplog):
    caplog.set_level(logging.INFO, "gradkiln")
    check(on_lengths(lambda x: x.as_strided((2,), (2,)) * 2, (3, 4, 5), dynamic=True))
    assert plans == [()] * 3 and "it calls as_strided" in caplog.text
