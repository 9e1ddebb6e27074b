"""How the ranks on one machine share its cores and its GPUs."""

import os
from collections.abc import Sequence

from ...backends import devices
from ...backends.cpu import host
from ...ir.support.threads import usable_cores
from .ranks import Ranks


def share_cores(neighbours: Sequence[Sequence[int]]) -> None:
    """`neighbours` has each local rank's usable cores. Ranks that were bound apart keep theirs."""
    if not os.environ.get("GRADKILN_THREADS", "").strip():
        own = set(usable_cores())
        sharing = sum(not own.isdisjoint(cores) for cores in neighbours)
        os.environ["GRADKILN_THREADS"] = str(max(1, host.thread_count() // sharing))


def device_for(ranks: Ranks, name: str | None) -> str | None:
    """A kind of GPU with no number becomes the one of that kind that is this rank's."""
    if ranks.size == 1:
        return name
    wanted = str(name if name is not None else os.environ.get("GRADKILN_DEVICE") or "auto").strip().lower()
    kind = devices.best_present().partition(":")[0] if wanted == "auto" else wanted
    if kind not in ("cuda", "vulkan", "metal"):
        return kind if wanted == "auto" else name
    found = [info for info in devices.survey(kind) if info.spec]
    found = [info for info in found if not info.software] or found
    return found[ranks.local_rank % len(found)].name if found else kind
