"""A module on disk: an uncompressed zip of a JSON manifest, code and weights, each under the zip's checksum.

Nothing is ever extracted, and nothing that is read can be larger than the file.
"""

import functools
import json
import math
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.errors import DataError
from ...ir.limits import parse_json
from ...ir.version import __version__
from ..files import replacing
from . import manifest
from .contents import Contents, Values

MOST_MANIFEST_BYTES = 64 * 2**20
MOST_MEMBERS = 100_000

_MANIFEST = "manifest.json"
_MEMBER = re.compile(r"manifest\.json|(blobs|weights)/[0-9]{1,9}")
_DAMAGE = (zipfile.BadZipFile, struct.error, EOFError, ValueError, RuntimeError, OverflowError)


def write_module(path: Path, contents: Contents, values: Values) -> None:
    """Equal contents give equal bytes."""
    blobs: dict[bytes, str] = {}
    fields = manifest.encode(contents, lambda blob: blobs.setdefault(blob, f"blobs/{len(blobs)}"))
    text = json.dumps(fields | {"written_by": f"gradkiln {__version__}"}, separators=(",", ":")).encode()
    members: dict[str, Any] = {_MANIFEST: text} | {name: blob for blob, name in blobs.items()}
    members |= {f"weights/{n}": value.reshape(-1).view("uint8").data for n, value in enumerate(values)}
    try:
        _check_limits(len(members), len(text))
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"cannot write the module {path}: {reason}") from None


def _check_limits(members: int, manifest_bytes: int) -> None:
    if members > MOST_MEMBERS:
        raise ValueError(f"it has {members:,} members, past the limit of {MOST_MEMBERS:,}")
    if manifest_bytes > MOST_MANIFEST_BYTES:
        raise ValueError(
            f"its manifest has {manifest_bytes:,} bytes, past the limit of {MOST_MANIFEST_BYTES:,}"
        )


def read_module(path: Path) -> tuple[Contents, Values]:
    try:
        if not path.is_file():
            raise DataError(f"there is no module file at {path}")
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise DataError(f"cannot read the module {path}: {error.strerror or error}") from None
    with file:
        try:
            if not b"PK\3\4".startswith(file.read(4)):
                raise DataError(f"{path} is not a gradkiln module")
            size = file.seek(0, 2)
            with zipfile.ZipFile(file) as archive:
                return _read(archive, size, path)
        # A damaged offset makes a seek fail with OSError.
        except (*_DAMAGE, OSError) as error:
            raise DataError(f"the module {path} is truncated or damaged: {str(error)[:200]}") from None


def _read(archive: zipfile.ZipFile, size: int, path: Path) -> tuple[Contents, Values]:
    members = {info.filename: info for info in archive.infolist()}
    if _MANIFEST not in members:
        raise DataError(f"{path} is not a gradkiln module: it has no manifest")
    _check_limits(len(members), members[_MANIFEST].file_size)
    if sum(max(info.file_size, info.compress_size) for info in members.values()) > size:
        raise ValueError("its members are larger than the file; a module is not compressed")

    def load(name: str) -> bytes:
        if name not in members:
            raise ValueError(f"it lacks the member {name!r}")
        if members[name].compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {name!r} is compressed")
        return archive.read(members[name])

    fields = parse_json(load(_MANIFEST))
    _check_version(fields, path)
    for name in members:
        if not _MEMBER.fullmatch(name):
            raise ValueError(f"it has the foreign member {name!r}")
    contents, values = manifest.decode(fields, functools.cache(load)), []
    for number, weight in enumerate(contents.weights):
        data = load(f"weights/{number}")
        if len(data) != 4 * math.prod(weight.shape):
            raise ValueError(f"the weight {weight.name!r} has {len(data):,} bytes")
        values.append(np.frombuffer(data, "<f4").reshape(weight.shape))
    return contents, values


def _check_version(fields: Any, path: Path) -> None:
    if not isinstance(fields, dict) or fields.get("format") != manifest.FORMAT:
        raise DataError(f"{path} is not a gradkiln module")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > manifest.VERSION:
        raise DataError(
            f"the module {path} has format version {version}, but gradkiln {__version__} reads up to "
            f"{manifest.VERSION}: upgrade gradkiln"
        )
