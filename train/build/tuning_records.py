"""Tuning records: a file of JSON lines that is only ever appended to. Their order does not matter.

trial    one setting of one kernel, with its time or its failure; only the tuner reads these
choice   a kernel's settings, confirmed on a whole step
step     the variant that won for a step; the choices of the same `run` go with it
"""

import functools
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...backends.settings import as_text
from ...ir.device import DeviceSpec
from ...ir.support.cache_folder import user_folder
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import PathLike, as_path, file_errors
from ...ir.support.limits import check_size, parse_json
from .variants import DEFAULT, VARIANTS

log = logging.getLogger("gradkiln")

VERSION = 1

Record = dict[str, Any]

_FIELDS: dict[str, dict[str, type]] = {
    "trial": {"device": str, "kernel": str, "settings": dict},
    "choice": {"device": str, "kernel": str, "settings": dict, "step": str, "run": str},
    "step": {"device": str, "step": str, "run": str, "variant": str, "compared": list},
}
_TRIAL_START = json.dumps({"version": VERSION, "record": "trial"})[:-1].encode()
_MOST_WARNINGS = 5
_MOST_BYTES, _MOST_LINE_BYTES = 2**30, 2**20


class Tuned(NamedTuple):
    """How to compile a step: a variant, and the text of some kernels' settings by their keys."""

    variant: str
    settings: Mapping[str, str]


def device_key(spec: DeviceSpec) -> str:
    return f"{spec.backend}, {spec.name}, {spec.arch}, {spec.cores} cores" + ", SPIR-V" * spec.spirv


def records_path(tuning: PathLike | bool | None) -> Path | None:
    """The file that `tuning=` stands for, or None for no records."""
    if tuning is False:
        return None
    if tuning is not None and tuning is not True:
        return as_path(tuning).absolute()
    named = os.environ.get("GRADKILN_TUNING")
    if named:
        return None if named == "off" else as_path(named).absolute()
    return user_folder() / "tuning.jsonl"


def records_for_build(tuning: PathLike | bool | None, spec: DeviceSpec) -> "Records":
    """A file that is named in the call must be there. Any other that cannot be read is done without."""
    path, named = records_path(tuning), not isinstance(tuning, bool | None)
    if path is None or not (named or os.path.exists(path)):
        return Records(spec)
    try:
        return Records(spec, path)
    except DataError as error:
        if named:
            raise InputError(f"{error}: make it with `gradkiln tune`, or pass tuning=False") from None
        log.warning("building untuned: %s", error)
        return Records(spec)


class Records:
    """Those of one device, as they stood when the file was read."""

    def __init__(self, spec: DeviceSpec, path: Path | None = None, trials: bool = False) -> None:
        self.path, self._device = path, device_key(spec)
        self.of_kind: dict[str, list[Record]] = {kind: [] for kind in _FIELDS}
        for record in _read(path, trials) if path else ():
            if record["device"] == self._device:
                self.of_kind[record["record"]].append(record)
        for kind in ("choice", "step"):
            self.of_kind[kind].sort(key=lambda record: record["run"])

    def tuned(self, step: Callable[[], str]) -> Tuned:
        """A tuned step gets just what was confirmed on it; any other, each kernel's latest choice."""
        own = self.runs_of(step()) if self.of_kind["step"] else []
        if not own:
            return Tuned(DEFAULT, self._latest)
        last = own[-1]
        choices = (c for c in self.of_kind["choice"] if (c["step"], c["run"]) == (last["step"], last["run"]))
        return Tuned(last["variant"], _by_kernel(choices))

    def runs_of(self, step: str) -> list[Record]:
        return [record for record in self.of_kind["step"] if record["step"] == step]

    @functools.cached_property
    def _latest(self) -> dict[str, str]:
        last = {record["step"]: record["run"] for record in self.of_kind["step"]}
        return _by_kernel(c for c in self.of_kind["choice"] if c["run"] >= last.get(c["step"], ""))

    def append(self, records: Iterable[tuple[str, Record]]) -> None:
        """Each is a kind and its fields. They land together, whoever else is writing."""
        assert self.path is not None
        lines = (
            {"version": VERSION, "record": kind, "device": self._device, **rest} for kind, rest in records
        )
        append_lines(self.path, "".join(json.dumps(line) + "\n" for line in lines).encode())


def _by_kernel(choices: Iterable[Record]) -> dict[str, str]:
    return {choice["kernel"]: as_text(choice["settings"]) for choice in choices}


def append_lines(path: Path, lines: bytes) -> None:
    with file_errors(f"cannot write the tuning records {path}"):
        _require_regular(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab+") as file:
            _lock(file, exclusive=True)
            # A writer that was killed may have left half a line, which must not spoil the next one.
            if lines and file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                lines = lines if file.read(1) == b"\n" else b"\n" + lines
            file.write(lines)


def _require_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")


def _lock(file: BinaryIO, exclusive: bool) -> None:
    """Held until the file is closed."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)


def _read(path: Path, trials: bool) -> Iterator[Record]:
    with file_errors(f"cannot read the tuning records {path}", ValueError):
        _require_regular(path)
        with open(path, "rb") as file:
            _lock(file, exclusive=False)
            check_size(os.fstat(file.fileno()).st_size, _MOST_BYTES, "it")
            lines = file.read().split(b"\n")
    skipped = 0
    for number, line in enumerate(lines, 1):
        # Nearly all lines are trials, and a build has no time to parse them.
        if (not trials and line.startswith(_TRIAL_START) and line.endswith(b"}")) or not line.strip():
            continue
        try:
            yield _parse(line)
        except (ValueError, RecursionError) as error:
            skipped += 1
            if skipped <= _MOST_WARNINGS:
                log.warning("skipping a damaged tuning record, line %d of %s: %.200s", number, path, error)
    if skipped > _MOST_WARNINGS:
        log.warning("skipped %d more damaged tuning records in %s", skipped - _MOST_WARNINGS, path)


def _parse(line: bytes) -> Record:
    check_size(len(line), _MOST_LINE_BYTES, "it")
    record = parse_json(line)
    if not isinstance(record, dict) or "version" not in record:
        raise ValueError("it has no version")
    if record["version"] != VERSION:
        raise ValueError(f"its version is {record['version']!r}, not {VERSION}")
    kind = record.get("record")
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise ValueError(f"its kind is {kind!r}")
    for name, type in _FIELDS[kind].items():
        if not isinstance(record.get(name), type):
            raise ValueError(f"its {name!r} is missing or malformed")
    if kind == "step" and record["variant"] not in VARIANTS:
        raise ValueError(f"there is no variant {record['variant']!r}")
    if kind == "trial" and not isinstance(record.get("failure"), str):
        times = record.get("us"), record.get("default_us")
        if not all(isinstance(us, float) and 0 < us < math.inf for us in times):
            raise ValueError("it has neither times nor a failure")
    return record
