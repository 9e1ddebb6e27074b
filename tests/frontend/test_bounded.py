import numpy as np
import pytest

from gradkiln.frontend.bounded import layouts, masks
from gradkiln.frontend.sizes import named, resolve, smaller, substitute

from support import ragged_runs
from support.ragged_graphs import GROUPS, RaggedGraph

BATCH, SEQ = named("batch"), named("seq")
SEEDS = range(36)
# Nearly all the time goes into compiling.
SHORT = [seed for seed in SEEDS if len(RaggedGraph(seed).groups) <= 6][:6]


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_beyond_the_true_sizes_reaches_a_result(seed):
    assert ragged_runs.mismatches(seed) == []


@pytest.mark.parametrize("seed", SHORT)
def test_nor_does_it_on_a_device(device, seed):
    assert ragged_runs.mismatches(seed, device) == []


def test_the_seeds_reach_every_group():
    assert {group for seed in SEEDS for group in RaggedGraph(seed).groups} == set(GROUPS)


def test_a_missing_mask_is_noticed(monkeypatch):
    monkeypatch.setattr(masks.Masks, "_clear", lambda *_: None)
    seed = next(seed for seed in SEEDS if "attention" in RaggedGraph(seed).groups)
    assert any(ragged_runs.mismatches(each) for each in SEEDS[seed:])


@pytest.mark.parametrize(
    ("before", "shape", "after"),
    [
        ((4, SEQ, 6), (4 * SEQ, 6), ((4, SEQ), (6,))),
        ((BATCH, SEQ, 6), (BATCH, SEQ, 2, 3), ((BATCH,), (SEQ,), (2,), (3,))),
        ((BATCH, 4, SEQ), (BATCH, 4 * SEQ), ((BATCH,), (4, SEQ))),
        ((SEQ, 6), (2 * SEQ, 3), ((2 * SEQ,), (3,))),
        ((BATCH, SEQ), (SEQ, BATCH), None),
        ((6, SEQ), (SEQ, 6), None),
    ],
)
def test_axes_merge_and_split_in_place_where_the_order_allows(before, shape, after):
    assert layouts.regrouped(layouts.plain(before), shape) == after


def test_names_can_be_filled_in_one_at_a_time():
    size = (BATCH * SEQ - 7) // (SEQ + 1) + smaller(BATCH, 9 - SEQ) * (SEQ % 3)
    for batch, seq in np.ndindex(5, 12):
        sizes = {"batch": batch + 1, "seq": seq + 1}
        assert resolve(substitute(size, {"batch": batch + 1}), sizes) == resolve(size, sizes)
        assert substitute(size, sizes) == resolve(size, sizes)
