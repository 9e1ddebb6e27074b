"""The limits of this process's control groups.

A container's are at the root of what it sees. Slurm and systemd set theirs some way down, on a group that
encloses the process's own, so every group up to the root counts. Versions 1 and 2 may be mounted together.
"""

import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


@functools.cache
def memory_limit() -> int | None:
    """In bytes."""
    names = "memory.max", "memory.limit_in_bytes"
    texts = (_read(folder / name).strip() for folder in _folders("memory") for name in names)
    return min((int(text) for text in texts if text.isdecimal()), default=None)


@functools.cache
def core_limit() -> float | None:
    """The quota of processor time, in cores. A set of cores shows in the process's affinity instead."""
    quotas = []
    for folder in _folders("cpu"):
        words = " ".join(_read(folder / f"cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us"))
        match words.split():
            case [quota, period] if quota.isdecimal():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _folders(controller: str) -> Iterator[Path]:
    """Those of the process's group and of each around it, wherever this controller may be mounted."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        (root, mount), (kind, _, options) = fields[3:5], fields[-3:]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container may be told its group's name on the host, and be shown that group as the root.
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, each) for each in (own, *own.parents))
