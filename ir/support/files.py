"""Users' paths, and replacing a file all at once."""

import contextlib
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import DataError, InputError

PathLike = str | os.PathLike[str]

# A save writes a partial file, and holds the lock of the same stem for as long as that exists.
_PARTIAL, _LOCK = ".partial", ".saving"
_LEFTOVER = re.compile(r"\.(.*)\.[0-9a-f]{12}(\.partial|\.saving)", re.DOTALL)
_NAME_KEPT = 100
_RECENT_SECONDS = 60


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path must be a string or a Path, but got {path!r}")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def file_errors(what: str, *others: type[Exception]) -> Iterator[None]:
    """Words an OSError, or one of `others`, as a DataError that starts with `what`."""
    worded: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except worded as error:
        raise DataError(f"{what}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. On any failure the old one stays.

    It has the permissions of the old one or, if there is none, of `like`.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError("it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    # To make room. The newest wait until this file is safe, or has failed.
    _clear_leftovers(target, older_than=_RECENT_SECONDS)
    partial = target.with_name(f".{target.name[:_NAME_KEPT]}.{secrets.token_hex(6)}{_PARTIAL}")
    model = target if target.exists() else like
    try:
        with _claimed(partial, wait=True):
            try:
                with open(partial, "xb", opener=_open_private if model else None) as file:
                    if model:
                        _copy_permissions(model, partial)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(partial, target)
            finally:
                partial.unlink(missing_ok=True)
    finally:
        _clear_leftovers(target, older_than=-math.inf)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _copy_permissions(old: Path, new: Path) -> None:
    """It stays private if it cannot have the old one's group, or if the file system has no permissions."""
    with contextlib.suppress(OSError):
        wanted, present = old.stat(), new.stat()
        if wanted.st_gid != present.st_gid:
            os.chown(new, -1, wanted.st_gid)
        # With the mode, it copies an access control list.
        shutil.copystat(old, new)
        if wanted.st_uid != present.st_uid:
            os.chown(new, wanted.st_uid, -1)


@contextlib.contextmanager
def _claimed(partial: Path, wait: bool) -> Iterator[bool]:
    """Whether its lock could be taken. The system lets go of that of a process that is killed."""
    path, stack = partial.with_suffix(_LOCK), contextlib.ExitStack()
    try:
        import filelock

        stack.enter_context(filelock.FileLock(path, timeout=-1 if wait else 0))
    # A file system may have no locks, and an install that only runs modules no library. Saving goes on.
    except (OSError, NotImplementedError, ImportError):
        held = False
    else:
        held = True
    try:
        yield held
    finally:
        stack.close()
        if held or wait:
            with contextlib.suppress(OSError):
                path.unlink()


def _clear_leftovers(target: Path, older_than: float) -> None:
    """Of killed saves in its folder. A partial file with no lock is taken for one only under its own name."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_LEFTOVER.fullmatch, os.listdir(target.parent))):
            if match[2] == _LOCK or match[1] == target.name[:_NAME_KEPT]:
                with contextlib.suppress(OSError):
                    _clear(target.with_name(match[0]), older_than)


def _clear(leftover: Path, older_than: float) -> None:
    if time.time() - leftover.stat().st_mtime > older_than:
        partial = leftover.with_suffix(_PARTIAL)
        with _claimed(partial, wait=False) as abandoned:
            if abandoned:
                partial.unlink()
