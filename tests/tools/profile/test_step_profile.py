import numpy as np
import pytest

from gradkiln.ir.plan import Dispatch, ExecutionPlan
from gradkiln.passes.work import work
from gradkiln.tools.profile.step_profile import account
from gradkiln.tools.profile.timeline import covered, lanes

from support.kernels import part


def test_intervals_against_counting_each_instant():
    random = np.random.default_rng(0)
    for _ in range(50):
        starts = random.integers(0, 60, 12)
        stamps = np.stack([starts, starts + random.integers(1, 15, 12)], axis=1)
        running = (stamps[:, :1] <= np.arange(80)) & (np.arange(80) < stamps[:, 1:])
        assert covered(stamps) == running.any(axis=0).sum()
        lane = np.array(lanes(stamps))
        assert lane.max() + 1 == running.sum(axis=0).max()
        assert all(running[lane == n].sum(axis=0).max() == 1 for n in set(lane))


def test_overlap_and_idle_time_of_known_stamps():
    plan = ExecutionPlan((), (), {}, (), (), (Dispatch(0, (), (), ""),) * 3)
    # Two steps to a submission. The second starts before the first's side branch has ended.
    run = 1000 * np.array([[0, 4], [5, 8], [5, 12], [10, 14], [15, 18], [15, 22]])
    profile = account(plan, [run + 10**18, run * 9, run, run // 2, run + 5], measured_us=12.0)
    assert profile.dispatch_us.tolist() == pytest.approx([4, 3, 7])
    assert (profile.span_us, profile.overlap_us, profile.idle_us) == pytest.approx((11, 4, 1))
    assert (profile.steps, profile.together) == (6, 2)
    assert profile.typical.tolist() == [[0, 4], [5, 8], [5, 12]]


def test_work_of_a_product_and_of_a_lookup():
    product = part(lambda b, x, w, bias: b.emit("relu", x @ w + bias), (3, 5), (5, 7), (7,)).kernel
    assert work(product) == (("matmul", "add", "relu"), 4 * (15 + 35 + 7 + 21), 2 * 3 * 5 * 7 + 2 * 21)
    lookup = part(lambda b, table, ids: b.emit("take", table, ids, axis=0), (99, 5), np.int32([1, 2])).kernel
    assert work(lookup) == (("take",), 4 * (10 + 2 + 10), 0)


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (True, 0), (True, 3), (False, 2)])
def test_attention_counts_the_visible_pairs_once(causal, window):
    def both(b, *operands):
        attrs = {"scale": 1.0, "causal": causal, "window": window}
        return b.emit_all("attention", *operands, **attrs)

    pairs = sum((j <= i or not causal) and abs(i - j) < (window or 99) for i in range(9) for j in range(5))
    kernel = part(both, (2, 4, 9, 8), (2, 2, 5, 8), (2, 2, 5, 6)).kernel
    assert work(kernel).flops == 2 * 4 * pairs * 2 * (8 + 6)
