"""The user's cache folder: entries by key, each a file under its own checksum.

Entries hold native code and a model's constants, so only their owner may read or write them. No process waits
for another: a file appears whole by being renamed, and equal keys give equal contents.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import re
import stat
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .files import as_path

# Apart from its parent, since what is logged there during a build is kept with the plan.
log = logging.getLogger("gradkiln.cache")

VARIABLE = "GRADKILN_CACHE"
PLAN, KERNEL, SOLUTION, PARTIAL = "plan", "kernel", "solution", "partial"
MOST_BYTES, MOST_FILES = 2 * 2**30, 20_000

_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}\.(?:({PLAN}|{KERNEL}|{SOLUTION})|\w+\.({PARTIAL}))")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Stored(NamedTuple):
    """`facts` is JSON data."""

    facts: Any
    blobs: Sequence[bytes]


class CacheFile(NamedTuple):
    used_ns: int
    nbytes: int
    kind: str
    name: str


def user_folder() -> Path:
    """Where gradkiln keeps what it can make again."""
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").joinpath("gradkiln").absolute()


def cache_path() -> Path | None:
    """A folder of our own even inside the one that the user names, whose mode and files are theirs."""
    named = os.environ.get(VARIABLE, "").strip()
    if named.lower() == "off":
        return None
    return (as_path(named).absolute() if named else user_folder()) / "compiled"


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def check_private(found: os.stat_result) -> None:
    if sys.platform == "win32":
        return
    if found.st_uid != os.geteuid():
        raise OSError("another user owns it")
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError("other users may write to it")


def _checksum(name: str, parts: Sequence[bytes | memoryview]) -> bytes:
    """With the name, so that an entry cannot pass for another."""
    digest = hashlib.sha256(name.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def _decoded(data: bytes) -> Stored:
    """Another version of gradkiln may have written it, under a right checksum."""
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        start = data.index(b"\n", _CHECKSUM_BYTES) + 1
        facts, sizes = json.loads(data[_CHECKSUM_BYTES:start])
        edges = list(itertools.accumulate(sizes, initial=start))
        if edges == sorted(edges) and edges[-1] == len(data):
            return Stored(facts, [data[first:last] for first, last in itertools.pairwise(edges)])
    raise OSError("it is damaged")


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class CacheFolder:
    """`scope` is a part of every key, and a key is known by its repr. What goes wrong is only a warning."""

    def __init__(self, path: Path, scope: object = "") -> None:
        self.path, self._scope = path, repr(scope)

    def prepare(self) -> bool:
        """Makes the folder, and tells whether it may be used."""
        try:
            if "~" in self.path.parts and not self.path.exists():
                raise OSError("this user has no home folder")
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            check_private(self.path.stat())
        except OSError as error:
            self._warn("use", error)
            return False
        return True

    def _name(self, kind: str, key: object) -> str:
        return f"{hashlib.sha256(repr((self._scope, key)).encode()).hexdigest()}.{kind}"

    def read(self, kind: str, key: object) -> Stored | None:
        name = self._name(kind, key)
        try:
            entry = _decoded(self._checked(name))
        except FileNotFoundError:
            return None
        except OSError as error:
            self._warn(f"read a {kind} of", error)
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path / name)
        return entry

    def _checked(self, name: str) -> bytes:
        with open(self.path / name, "rb", opener=_without_waiting) as file:
            # Of the open file too, since whoever may write to a folder above could swap ours for another.
            check_private(found := os.fstat(file.fileno()))
            data = file.read() if stat.S_ISREG(found.st_mode) and found.st_size <= MOST_BYTES else b""
        if data[:_CHECKSUM_BYTES] != _checksum(name, [memoryview(data)[_CHECKSUM_BYTES:]]):
            raise OSError("it is damaged")
        return data

    def write(self, kind: str, key: object, entry: Stored) -> None:
        """Call `trim` after the last. Nothing is synced, since the checksum shows what a power cut tore."""
        name = self._name(kind, key)
        parts = [json.dumps([entry.facts, list(map(len, entry.blobs))]).encode(), b"\n", *entry.blobs]
        try:
            if sum(map(len, parts)) > MOST_BYTES // 2:
                raise OSError("it would take more than half of the cache")
            descriptor, partial = tempfile.mkstemp(f".{PARTIAL}", name.removesuffix(kind), self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_checksum(name, parts), *parts])
                os.replace(partial, self.path / name)
            finally:
                Path(partial).unlink(missing_ok=True)
        except FileNotFoundError:
            pass  # The cache has just been cleared.
        except OSError as error:
            self._warn(f"write a {kind} to", error)

    def files(self) -> list[CacheFile]:
        """Our own, the least recently used first."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for each in listing:
                if (match := _OWN_NAME.fullmatch(each.name)) and not each.is_dir(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = each.stat(follow_symlinks=False)
                        kind = match[1] or match[2]
                        found.append(CacheFile(status.st_mtime_ns, status.st_size, kind, each.name))
        return sorted(found)

    def remove(self, file: CacheFile) -> None:
        (self.path / file.name).unlink(missing_ok=True)

    def trim(self) -> None:
        try:
            files = self.files()
            nbytes, count = sum(file.nbytes for file in files), len(files)
            for file in files:
                if nbytes <= MOST_BYTES and count <= MOST_FILES:
                    break
                self.remove(file)
                nbytes, count = nbytes - file.nbytes, count - 1
        except OSError as error:
            self._warn("trim", error)

    def _warn(self, doing: str, error: OSError) -> None:
        warn_once(
            f"cannot {doing} the cache {self.path}: {error.strerror or error}. "
            f"Builds go on without it; {VARIABLE} names another folder, or is `off`"
        )
