import pytest

from support import random_graphs as graphs
from support.graph_generator import GROUPS, RandomGraph


def _is_short_with_a_loop(case):
    return len(case.groups) <= 8 and any(node._op == "loop_start" for node in case.graph._nodes)


# Nearly all the time goes into compiling, so the suite keeps to short graphs, and compiles three twice.
SHORT = [seed for seed in range(200) if len(RandomGraph(seed, 0).groups) <= 8]
TWICE = [seed for seed in SHORT if seed % graphs.UNOPTIMISED_EVERY == 0]
SEEDS = [seed for seed in SHORT if seed not in TWICE][:20] + TWICE[:3]
SEEDS.append(next(seed for seed in range(1, 200, 2) if "pool" in RandomGraph(seed, 0).groups[:5]))
SEEDS.append(next(seed for seed in range(1, 999, 2) if _is_short_with_a_loop(RandomGraph(seed, 0))))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_trains_as_the_reference_does(device, seed):
    assert graphs.mismatches(seed, device) == []


def test_the_seeds_reach_every_group():
    assert {group for seed in SEEDS for group in RandomGraph(seed, 0).groups} == set(GROUPS)


def test_a_rate_that_is_off_by_a_hundredth_is_noticed(any_device, monkeypatch):
    step = graphs.gk.Session.step

    def hasty(session, feed):
        session.set_lr_multiplier("", 1.01)
        step(session, feed)

    monkeypatch.setattr(graphs.gk.Session, "step", hasty)
    assert any("parameter:" in line for line in graphs.mismatches(3, any_device))
