"""A module on disk: an uncompressed zip of a JSON manifest, code and weights, each under the zip's checksum.

Nothing is ever extracted, and nothing that is read can be larger than the file.
"""

import contextlib
import functools
import json
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.state.packed import Packed
from ...ir.support.errors import DataError
from ...ir.support.files import file_errors, replacing
from ...ir.support.limits import check_size, parse_json
from ...ir.support.version import __version__
from ...train.checkpoint.tensor_file import bytes_of
from . import manifest
from .contents import Contents, Values, values_of
from .forms import FORMAT, VERSION

MOST_MANIFEST_BYTES = 64 * 2**20
MOST_MEMBERS = 100_000

_MANIFEST = "manifest.json"
_MEMBER = re.compile(r"manifest\.json|(blobs|weights)/[0-9]{1,9}")
_DAMAGE = (zipfile.BadZipFile, struct.error, EOFError, ValueError, RuntimeError, OverflowError)


def write_module(path: Path, contents: Contents, values: Values) -> None:
    """Equal contents give equal bytes."""
    blobs: dict[bytes, str] = {}
    with file_errors(f"cannot write the module {path}", ValueError):
        fields = manifest.encode(contents, lambda blob: blobs.setdefault(blob, f"blobs/{len(blobs)}"))
        text = json.dumps(fields | {"written_by": f"gradkiln {__version__}"}, separators=(",", ":")).encode()
        members: dict[str, Any] = {_MANIFEST: text} | {name: blob for blob, name in blobs.items()}
        _check_limits(len(members) + len(contents.weights), len(text))
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
            for number, weight in enumerate(contents.weights):
                archive.writestr(zipfile.ZipInfo(f"weights/{number}"), bytes_of(values[weight.name]))


def _check_limits(members: int, manifest_bytes: int) -> None:
    if members > MOST_MEMBERS:
        raise ValueError(f"it has {members:,} members, past the limit of {MOST_MEMBERS:,}")
    check_size(manifest_bytes, MOST_MANIFEST_BYTES, "its manifest")


def read_module(path: Path) -> tuple[Contents, Values]:
    with opened_module(path) as (contents, values):
        return contents, dict(values)


@contextlib.contextmanager
def opened_module(path: Path) -> Iterator[tuple[Contents, Values]]:
    """Each weight is read, and checked, when it is asked for."""
    with file_errors(f"cannot read the module {path}"):
        if not path.is_file():
            raise DataError(f"there is no module file at {path}")
        file = open(path, "rb")  # noqa: SIM115
    with file:
        with _damage_worded(path):
            if not b"PK\3\4".startswith(file.read(4)):
                raise DataError(f"{path} is not a gradkiln module")
            size = file.seek(0, 2)
            found = _read(zipfile.ZipFile(file), size, path)
        yield found


@contextlib.contextmanager
def _damage_worded(path: Path) -> Iterator[None]:
    try:
        yield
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

    def member(name: str) -> zipfile.ZipInfo:
        if name not in members:
            raise ValueError(f"it lacks the member {name!r}")
        if members[name].compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its member {name!r} is compressed")
        return members[name]

    def load(name: str) -> bytes:
        return archive.read(member(name))

    fields = parse_json(load(_MANIFEST))
    _check_version(fields, path)
    for name in members:
        if not _MEMBER.fullmatch(name):
            raise ValueError(f"it has the foreign member {name!r}")
    contents = manifest.decode(fields, functools.cache(load))
    homes = {weight.name: member(f"weights/{number}") for number, weight in enumerate(contents.weights)}
    weights = {weight.name: weight for weight in contents.weights}
    for name, home in homes.items():
        if home.file_size != weights[name].nbytes:
            raise ValueError(f"the weight {name!r} has {home.file_size:,} bytes")

    def read_weight(name: str) -> np.ndarray | Packed:
        _, shape, _, storage = weights[name]
        with _damage_worded(path):
            words = np.frombuffer(archive.read(homes[name]), "<f4")
        return Packed.from_bytes(words, shape, storage) if storage else words.reshape(shape)

    return contents, values_of(contents.weights, read_weight)


def _check_version(fields: Any, path: Path) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DataError(f"{path} is not a gradkiln module")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > VERSION:
        raise DataError(
            f"the module {path} has format version {version}, but gradkiln {__version__} reads up to "
            f"{VERSION}: upgrade gradkiln"
        )
