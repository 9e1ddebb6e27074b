"""Launches of a GPU, compiled through the user's cache. Each has a binary of its own there."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.device import DeviceSpec
from ..ir.kernel import Kernel, Launch
from ..ir.plan import KernelCode
from ..ir.plan_codec import decode_kernel, encode_kernel
from ..ir.support.cache_folder import KERNEL, CacheFolder, Stored

# For each launch, the settings of each of its kernels. None stands for the defaults.
Choices = Sequence[Sequence[Any] | None] | None
Compiled = tuple[list[bytes], list[KernelCode]]


def symbol(*kernels: Kernel) -> str:
    """A name for their code that does not depend on what else a plan holds."""
    digest = hashlib.sha256("".join(kernel.digest for kernel in kernels).encode())
    return f"{kernels[0].name}_{digest.hexdigest()[:16]}"


def compile_missing(
    compile: Callable[[Sequence[Launch], DeviceSpec, Choices], Compiled],
    launches: Sequence[Launch],
    spec: DeviceSpec,
    choices: Choices,
    cache: CacheFolder,
) -> Compiled:
    """`compile` must give each launch a binary of its own."""
    choices = choices or [None] * len(launches)
    keys = [([kernel.digest for kernel in each], own) for each, own in zip(launches, choices, strict=True)]
    found = {n: stored for n, key in enumerate(keys) if (stored := cache.read(KERNEL, key))}
    if missing := [n for n in range(len(launches)) if n not in found]:
        binaries, codes = compile([launches[n] for n in missing], spec, [choices[n] for n in missing])
        for n, binary, code in zip(missing, binaries, codes, strict=True):
            found[n] = Stored(encode_kernel(code), [binary])
            cache.write(KERNEL, keys[n], found[n])
        cache.trim()
    entries = [found[n] for n in range(len(launches))]
    codes = [dataclasses.replace(decode_kernel(each.facts), binary=n) for n, each in enumerate(entries)]
    return [each.blobs[0] for each in entries], codes
