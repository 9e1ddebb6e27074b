"""Where a model's files come from: a folder, or the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

from ...ir.support.errors import DataError, InputError
from ...ir.support.files import file_errors
from ...ir.support.limits import parse_json
from ..provenance import Base

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MOST_JSON_BYTES = 16 << 20


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def find(self, *names: str) -> Path | None:
        """The first of these files that there is."""
        return next((self._path / name for name in names if os.path.isfile(self._path / name)), None)

    find_if_reachable = find


class _UnreachableError(DataError):
    pass


class Hub:
    """Each file is fetched when it is asked for, so a model that is refused costs no large download."""

    def __init__(self, name: str, snapshot: Path | None = None) -> None:
        self._name = name
        # The cache's folder for the commit that the first file came from. The others come from it too.
        self._snapshot = snapshot

    def __str__(self) -> str:
        return self._name

    def find(self, *names: str) -> Path | None:
        """One that is in the cache comes first, so that a model that was loaded once needs no network."""
        cached = self._snapshot and Folder(self._snapshot).find(*names)
        return cached or next(filter(None, map(self._fetch, names)), None)

    def find_if_reachable(self, *names: str) -> Path | None:
        """For files that few models have. Without a network, the cache decides."""
        try:
            return self.find(*names)
        except _UnreachableError:
            return None

    def _fetch(self, name: str) -> Path | None:
        commit = self._snapshot.name if self._snapshot else None
        lead = f"there is no folder {self._name!r}, and"
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise DataError(
                f"{lead} fetching a model by name needs huggingface_hub: pip install huggingface_hub"
            ) from None
        try:
            path = Path(huggingface_hub.hf_hub_download(self._name, name, revision=commit))
        # The classes of its network errors change from release to release.
        except Exception as error:
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not unreachable:
                return None
            kind = _UnreachableError if unreachable else DataError
            raise kind(f"{lead} the Hugging Face Hub did not give its {name}: {error}") from None
        self._snapshot = path.parent
        return path


Source = Folder | Hub


def open_source(name_or_folder: Any) -> Source:
    if not isinstance(name_or_folder, str | os.PathLike) or name_or_folder == "":
        raise InputError(f"a name on the Hugging Face Hub or a folder is needed, but got {name_or_folder!r}")
    path = os.path.expanduser(os.fsdecode(name_or_folder))
    if os.path.isdir(path):
        return Folder(Path(path))
    if os.path.exists(path):
        raise DataError(f"{path} is a file: give the folder that holds the configuration and the weights")
    if isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder):
        return Hub(name_or_folder)
    raise DataError(f"there is no folder {path!r}")


def base_of(source: Source, names: dict[str, str]) -> Base:
    config = source.find("config.json")
    assert config
    folder, from_hub = config.parent.absolute(), isinstance(source, Hub)
    return Base(str(source if from_hub else folder), folder, from_hub, names)


def source_of(base: Base) -> Source:
    return Hub(base.name, base.folder) if base.from_hub else Folder(base.folder)


def read_json(path: Path) -> dict[str, Any]:
    with file_errors(f"cannot read {path}", ValueError):
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it is larger than {_MOST_JSON_BYTES >> 20} MiB")
        content = parse_json(path.read_bytes())
    if not isinstance(content, dict):
        raise DataError(f"cannot read {path}: it holds no JSON object")
    return content
