"""Plans on disk: a zip of one JSON manifest and binary members, each under the zip's own checksum."""

import contextlib
import functools
import hashlib
import json
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...ir.plan import ExecutionPlan
from ...ir.plan_codec import decode_plan, encode_plan
from ...ir.support.errors import DataError
from ...ir.support.files import replacing
from ...ir.support.limits import check_size, parse_json

FORMAT = "gradkiln-plans"
VERSION = 2

# Named parts, sorted by name.
Key = tuple[tuple[str, str], ...]

_MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 256 * 2**20
_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError)
_DAMAGED_MANIFEST = (AttributeError, LookupError, ValueError, TypeError)


def key_of(parts: Mapping[str, Any]) -> Key:
    return tuple(sorted((name, str(value)) for name, value in parts.items()))


def write_plans(path: Path, key: Key, plans: Mapping[Key, ExecutionPlan]) -> None:
    """`key` is what all the plans have in common."""
    blobs: dict[str, bytes] = {}

    def store(blob: bytes) -> str:
        name = f"blobs/{hashlib.sha256(blob).hexdigest()}"
        blobs[name] = blob
        return name

    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "key": dict(key),
        "plans": [{"key": dict(entry), **encode_plan(plan, store)} for entry, plan in plans.items()],
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        for name, blob in blobs.items():
            archive.writestr(name, blob)


def read_plans(path: Path) -> tuple[Key, dict[Key, ExecutionPlan]]:
    try:
        with zipfile.ZipFile(path) as archive:
            load = functools.cache(functools.partial(_member, archive))
            manifest = parse_json(load(_MANIFEST))
            if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
                raise DataError(
                    f"its format is {manifest['format']} {manifest['version']}, not {FORMAT} {VERSION}"
                )
            plans = {key_of(plan["key"]): decode_plan(plan, load) for plan in manifest["plans"]}
            return key_of(manifest["key"]), plans
    except OSError as error:
        raise DataError(f"it cannot be read ({error.strerror or error})") from None
    except (*_DAMAGED_ZIP, *_DAMAGED_MANIFEST) as error:
        raise DataError(f"it is damaged ({error})") from None


def holds_other_work(path: Path) -> bool:
    """Whether it is no damaged cache, but safetensors, an array, or a zip of something else."""
    with contextlib.suppress(OSError, DataError, *_DAMAGED_ZIP, *_DAMAGED_MANIFEST):
        with path.open("rb") as file:
            start = file.read(10)
        if start[4:] == b'\0\0\0\0{"' or start.startswith(b"\x93NUMPY"):
            return True
        with zipfile.ZipFile(path) as archive:
            if _MANIFEST in archive.namelist():
                return bool(parse_json(_member(archive, _MANIFEST))["format"] != FORMAT)
            return any(name.endswith((".npy", ".pkl")) for name in archive.namelist())
    return False


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Only the manifest is compressed, so nothing else can be larger than the file."""
    info = archive.getinfo(name)
    methods = [zipfile.ZIP_STORED]
    if name == _MANIFEST:
        methods.append(zipfile.ZIP_DEFLATED)
        check_size(info.file_size, _MOST_MANIFEST_BYTES, "its manifest")
    if info.compress_type not in methods:
        raise ValueError(f"its member {name!r} is compressed as gradkiln never does")
    with archive.open(info) as member:
        return member.read(info.file_size + 1)
