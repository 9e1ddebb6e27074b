import os

import pytest

from gradkiln.ir import workers


@pytest.mark.parametrize(
    ("quota", "wanted"),
    [(None, 5), ("max 100000\n", 5), ("250000 100000\n", 3), ("10000 100000\n", 1), ("900000 100000\n", 5)],
)
def test_cores_are_counted_within_the_affinity_and_the_quota(quota, wanted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 5, 6, 7}, raising=False)
    monkeypatch.setattr(workers, "_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert workers.core_count() == wanted
