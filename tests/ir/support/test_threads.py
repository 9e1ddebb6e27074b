import os

import pytest

from gradkiln.backends.cpu import host
from gradkiln.ir.support import cgroups, threads

V2 = "30 1 0:26 / {}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 1 0:27 {root} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:28 {root} {0}/memory rw - cgroup cgroup rw,memory\n"
    "33 1 0:29 {root} {0}/cpuset rw - cgroup cgroup rw,cpuset\n"
)
JOB = "slurm/uid_7/job_9"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes up /proc/self and the groups' files, on five cores of 192."""
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 5, 6, 7}, raising=False)
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)

    def forget():
        cgroups.core_limit.cache_clear()
        cgroups.memory_limit.cache_clear()

    def make(groups, mounts, files, root="/"):
        for name, text in {
            "cgroup": groups,
            "mountinfo": mounts.format(tmp_path, root=root),
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    forget()
    yield make
    forget()


@pytest.mark.parametrize(
    ("quota", "wanted"),
    [(None, 5), ("max 100000\n", 5), ("250000 100000\n", 3), ("10000 100000\n", 1), ("900000 100000\n", 5)],
)
def test_cores_are_counted_within_the_affinity_and_the_quota(quota, wanted, machine):
    machine("0::/\n", V2, {"unified/cpu.max": quota} if quota else {})
    assert threads.core_count() == wanted


def test_the_tightest_of_nested_groups_counts(machine):
    files = {
        "unified/slurm/cpu.max": "400000 100000\n",
        "unified/slurm/memory.max": "9000000\n",
        f"unified/{JOB}/cpu.max": "200000 100000\n",
        f"unified/{JOB}/memory.max": "5000000\n",
        f"unified/{JOB}/step_0/cpu.max": "max 100000\n",
        f"unified/{JOB}/step_0/memory.max": "max\n",
        "unified/slurm/uid_7/job_8/memory.max": "1000\n",
    }
    machine(f"0::/{JOB}/step_0\n", V2, files)
    assert (threads.core_count(), host.memory_bytes()) == (2, 5_000_000)


@pytest.mark.parametrize(("root", "job"), [("/", JOB), (f"/{JOB}", ".")], ids=["host", "container"])
def test_version_1(machine, root, job):
    files = {
        f"cpu/{job}/cpu.cfs_quota_us": "150000\n",
        f"cpu/{job}/cpu.cfs_period_us": "50000\n",
        f"cpu/{job}/step_0/cpu.cfs_quota_us": "-1\n",
        f"cpu/{job}/step_0/cpu.cfs_period_us": "100000\n",
        f"memory/{job}/memory.limit_in_bytes": "7000000\n",
        f"memory/{job}/step_0/memory.limit_in_bytes": "9223372036854771712\n",
    }
    groups = f"4:memory:/{JOB}/step_0\n3:cpu,cpuacct:/{JOB}/step_0\n2:cpuset:/other\n0::/\n"
    machine(groups, V1 + V2.replace("{}", "{0}"), files, root)
    assert (threads.core_count(), host.memory_bytes()) == (3, 7_000_000)


def test_a_system_without_groups_has_no_limits(machine):
    assert (threads.core_count(), cgroups.memory_limit()) == (5, None)
