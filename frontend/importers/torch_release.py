"""Which release a version of PyTorch belongs to."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """A build such as 2.10.0a0+abc, as NVIDIA's containers have, counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
