import itertools
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from gradkiln.ir.support.cache_folder import CacheFolder
from gradkiln.passes.egraph import ilp
from gradkiln.passes.egraph.extraction import WHOLE, ENode, extract


def solve(eclasses, roots, **more):
    return extract(eclasses, roots, range(len(eclasses)), [0] * len(eclasses), **more)


def total(eclasses, roots, picks):
    needed = set(roots)
    for eclass in reversed(range(len(eclasses))):
        if eclass in needed:
            needed.update(eclasses[eclass][picks[eclass]].children)
    return sum(eclasses[eclass][picks[eclass]].cost for eclass in needed)


def sharing(at):
    """Two e-classes that cost 3 each apart, or 4 together."""
    return [[ENode(4, (), "shared")], *([ENode(3, (), "own"), ENode(0, (at,), "view")] for _ in range(2))]


def test_shared_work_is_counted_once():
    assert [node.label for node in solve(sharing(0), [1, 2]).values()] == ["shared", "view", "view"]
    assert [node.label for node in solve(sharing(0), [1]).values()] == ["own"]


@pytest.mark.parametrize("seed", range(10))
def test_small_egraphs_match_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    eclasses = [
        [ENode(rng.random(), tuple(rng.permutation(n)[:2].tolist()), pick) for pick in range(2)]
        for n in range(9)
    ]
    best = min(total(eclasses, [7, 8], picks) for picks in itertools.product(range(2), repeat=9))
    assert sum(node.cost for node in solve(eclasses, [7, 8]).values()) == pytest.approx(best)


def test_capacities_hold():
    eclasses = [[ENode(5, (), "dear"), ENode(n, (), "cheap", "room")] for n in range(4)]
    chosen = solve(eclasses, range(4), capacities={"room": 2})
    assert [node.label for node in chosen.values()] == ["cheap", "cheap", "dear", "dear"]


def test_windows_reach_the_optimum_of_a_long_repetition():
    eclasses = [nodes for n in range(WHOLE) for nodes in sharing(3 * n)]
    chosen = solve(eclasses, [n for n in range(len(eclasses)) if n % 3])
    assert sum(node.cost for node in chosen.values()) == 4 * WHOLE


def test_a_window_that_the_cache_holds_is_not_solved_again(tmp_path):
    def picked(dear):
        eclasses = [nodes for n in range(100) for nodes in sharing(3 * n)]
        eclasses[0][0].cost = dear
        roots = [n for n in range(len(eclasses)) if n % 3]
        with mock.patch.object(ilp, "solve", wraps=ilp.solve) as solver:
            chosen = solve(eclasses, roots, cache=CacheFolder(tmp_path))
        return [node.label for node in chosen.values()], solver.call_count

    shared = ["shared", "view", "view"]
    assert [picked(4), picked(4)] == [(shared * 100, 1), (shared * 100, 0)]
    assert picked(7) == (["own", "own", *shared * 99], 1)


def test_egglog_still_imports_after_its_bindings():
    program = """
import sys
from gradkiln.passes.egraph import engine
assert "egglog" not in sys.modules
import egglog
assert egglog.EGraph().extract(egglog.i64(1) + 2).value == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
