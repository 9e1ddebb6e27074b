"""A Session's compiled plans, and the file that keeps them between processes."""

import dataclasses
import functools
import hashlib
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ...backends.table import BACK_ENDS
from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan
from ...ir.support.errors import DataError
from ...ir.support.source_tree import PACKAGES, ROOT
from ..distributed.ranks import ALONE, Ranks
from .plan_file import Key, holds_other_work, key_of, read_plans, write_plans

log = logging.getLogger("gradkiln")

# Distributions, and the module that each installs.
_COMPILERS = {"apache-tvm": "tvm", "apache-tvm-ffi": "tvm_ffi", "egglog": "egglog"}
_LONGEST_SHOWN = 48


class PlanCache:
    """Plans by the named parts that tell one entry point from another. With a `path`, they persist."""

    def __init__(
        self, path: Path | None = None, common: Mapping[str, str] | None = None, ranks: Ranks = ALONE
    ) -> None:
        """`common` names everything that shapes all the plans alike."""
        self._path, self._common, self._ranks = path, key_of(common or {}), ranks
        self._plans = self._load(path) if path else {}
        self.loaded = len(self._plans)
        self.compiled = 0

    def get(
        self, key: Key, compile: Callable[[], ExecutionPlan], tuning: Mapping[str, str] | None = None
    ) -> ExecutionPlan:
        """A plan also goes stale when `tuning` has other settings for one of its own kernels."""
        if key in self._plans:
            if all((tuning or {}).get(kernel, "") == was for kernel, was in self._plans[key].tuning.items()):
                return self._plans[key]
            log.warning("rebuilding a plan of the cache %s: its tuning records changed", self._path)
        elif self.loaded:
            nearest = min((_differences(other, key) for other in self._plans), key=len)
            log.info("plan cache %s has no such plan yet: %s", self._path, "; ".join(nearest))
        if self._ranks.folder:
            from ..distributed.plans import compiled_once

            identity = self._common, key, sorted((tuning or {}).items())
            compile = functools.partial(compiled_once, self._ranks, identity, compile)
        self._plans[key] = compile()
        self.compiled += 1
        self._save()
        return self._plans[key]

    def _load(self, path: Path) -> dict[Key, ExecutionPlan]:
        try:
            if not path.exists():
                log.info("plan cache %s does not exist yet", path)
                return {}
            if not path.is_file():
                raise DataError("it is not a regular file")
            common, plans = read_plans(path)
        except (DataError, OSError) as error:
            if os.path.isfile(path) and holds_other_work(path):
                raise DataError(
                    f"{path} holds weights or data, which a plan cache would replace: give it another path"
                ) from None
            log.warning("rebuilding the plan cache %s: %s", path, error)
            return {}
        if common != self._common:
            changes = "; ".join(_differences(common, self._common))
            log.warning("rebuilding the plan cache %s: it is stale (%s)", path, changes)
            return {}
        log.info("loaded %d plans from %s", len(plans), path)
        return plans

    def _save(self) -> None:
        if self._path is None or self._ranks.local_rank:
            return
        try:
            write_plans(self._path, self._common, self._plans)
        except OSError as error:
            log.warning("cannot write the plan cache %s: %s", self._path, error.strerror or error)


def _differences(old: Key, new: Key) -> list[str]:
    before, after = dict(old), dict(new)
    found = []
    for name in sorted(before | after):
        was, now = before.get(name, "absent"), after.get(name, "absent")
        if was != now:
            short = max(len(was), len(now)) <= _LONGEST_SHOWN
            found.append(f"{name} was {was}, is {now}" if short else f"{name} changed")
    return found


def toolchain_parts(spec: DeviceSpec) -> dict[str, str]:
    """The parts of a key that do not come from the model."""
    compilers = _COMPILERS | BACK_ENDS[spec.backend].compilers()
    return {
        "gradkiln source": _source_digest(),
        **{f"{name} version": _version(name, module) for name, module in compilers.items()},
        **{f"target {name}": str(value) for name, value in dataclasses.asdict(spec).items()},
    }


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in PACKAGES:
        for file in sorted((ROOT / folder).rglob("*")):
            if file.suffix in (".py", ".egg"):
                digest.update(file.relative_to(ROOT).as_posix().encode() + b"\0" + file.read_bytes() + b"\0")
    return digest.hexdigest()


@functools.cache
def _version(distribution: str, module: str) -> str:
    """Where a package was installed without metadata, its place and date stand for its version."""
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        spec = importlib.util.find_spec(module)
        places = list(spec.submodule_search_locations or ()) if spec else []
        return ", ".join(f"{place} at {Path(place).stat().st_mtime_ns}" for place in places) or "absent"
