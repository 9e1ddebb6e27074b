"""The cache that every build uses: plans with what their build reported, in the user's cache folder."""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...ir.device import DeviceSpec
from ...ir.plan import ExecutionPlan
from ...ir.plan_codec import decode_plan, encode_plan
from ...ir.support.cache_folder import PLAN, CacheFolder, Stored, cache_path, warn_once
from ...ir.support.origins import describe
from ...ir.types import Origin
from ...passes.context import PassContext, Record
from .toolchain import source_changed, toolchain_parts

log = logging.getLogger("gradkiln")


def open_cache(spec: DeviceSpec) -> CacheFolder | None:
    """The entries for this device and these compilers, unless the cache is off or cannot be used."""
    path = cache_path()
    if path is None:
        return None
    if source_changed():
        warn_once(
            "gradkiln's files have changed since it was imported, so this process does without its cache"
        )
        return None
    folder = CacheFolder(path, toolchain_parts(spec))
    return folder if folder.prepare() else None


def context_parts(context: PassContext) -> dict[str, Any]:
    """All that the passes are told. A field that is added to PassContext is thus in every key."""
    fields = {
        name: value for name, value in vars(context).items() if name not in ("observer", "record", "cache")
    }
    fields["update"] = context.update and context.update.digest
    return {f"context {name}": value for name, value in fields.items()}


class CachedPlan:
    """The place of one plan in the cache.

    `origins` are the lines of the user's that made the graph. They are stored by their number, so a plan
    outlasts an edit that only moves them, and the cache holds no path or line of the user's source.
    `notes` is JSON data of the caller's that compiling fills in, and that is kept with the plan.
    """

    def __init__(
        self,
        spec: DeviceSpec,
        key: object,
        origins: Sequence[Origin],
        record: Record,
        notes: dict[str, Any] | None = None,
    ) -> None:
        self._spec, self._key, self._origins, self._record = spec, key, origins, record
        self._notes = {} if notes is None else notes

    def load(self) -> ExecutionPlan | None:
        """It also fills in the record and the notes, and repeats the build's warnings."""
        folder = None if os.environ.get("GRADKILN_DUMP_IR") else open_cache(self._spec)
        stored = folder.read(PLAN, self._key) if folder else None
        if stored is None:
            return None
        facts = stored.facts
        for name, value in facts["record"].items():
            empty = getattr(self._record, name)
            setattr(self._record, name, type(empty)(value))
        self._record.missed = [self._in_words(*each) for each in facts["record"]["missed"]]
        self._record.nodes = {name: tuple(pair) for name, pair in facts["record"]["nodes"].items()}
        self._record.from_cache = True
        self._notes.update(facts["notes"])
        for message in facts["warnings"]:
            log.warning("%s", message)
        plan = decode_plan(facts["plan"], lambda number: stored.blobs[int(number)])
        return _with_origins(plan, {Origin("", n): origin for n, origin in enumerate(self._origins)})

    def compile(self, compile: Callable[[], ExecutionPlan]) -> ExecutionPlan:
        with _warnings_heard() as warnings:
            plan = compile()
        if folder := open_cache(self._spec):
            folder.write(PLAN, self._key, self._stored(plan, warnings))
            folder.trim()
        return plan

    def _stored(self, plan: ExecutionPlan, warnings: list[str]) -> Stored:
        blobs: dict[bytes, str] = {}
        numbered = _with_origins(plan, {origin: Origin("", n) for n, origin in enumerate(self._origins)})
        facts = {
            "plan": encode_plan(numbered, lambda blob: blobs.setdefault(blob, str(len(blobs)))),
            "record": vars(self._record) | {"missed": self._missed()},
            "notes": self._notes,
            "warnings": warnings,
        }
        return Stored(facts, list(blobs))

    def _missed(self) -> list[tuple[str, int | None]]:
        """Each line of the report without its place, and the number of that."""
        places = list(map(describe, self._origins)) if self._record.missed else []
        found = []
        for line in dict.fromkeys(self._record.missed):
            number = next((n for n, place in enumerate(places) if line.endswith(place)), None)
            found.append((line if number is None else line.removesuffix(places[number]), number))
        return found

    def _in_words(self, problem: str, number: int | None) -> str:
        return problem if number is None else problem + describe(self._origins[number])


def _with_origins(plan: ExecutionPlan, new: Mapping[Origin, Origin]) -> ExecutionPlan:
    dispatches = (
        dataclasses.replace(each, origins=tuple(new.get(origin, origin) for origin in each.origins))
        for each in plan.dispatches
    )
    return dataclasses.replace(plan, dispatches=tuple(dispatches))


@contextlib.contextmanager
def _warnings_heard() -> Iterator[list[str]]:
    """Those that this thread logs."""
    heard, thread = [], threading.get_ident()

    def hear(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and threading.get_ident() == thread:
            heard.append(record.getMessage())
        return True

    log.addFilter(hear)
    try:
        yield heard
    finally:
        log.removeFilter(hear)
