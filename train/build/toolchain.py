"""What shapes compiled code besides the model: gradkiln's source, the compilers and the device."""

import dataclasses
import functools
import hashlib
import importlib.util
import os
import platform
import time
from pathlib import Path

from ...backends.table import back_end_of
from ...ir.device import DeviceSpec
from ...ir.support.source_tree import PACKAGES, ROOT
from ...ir.support.version import __version__

# Distributions, and the module that each installs. The last three fold constants and choose among fusions.
_COMPILERS = {
    "apache-tvm": "tvm",
    "apache-tvm-ffi": "tvm_ffi",
    "egglog": "egglog",
    "ml_dtypes": "ml_dtypes",
    "numpy": "numpy",
    "scipy": "scipy",
}
_IMPORTED = time.time()


def toolchain_parts(spec: DeviceSpec) -> dict[str, str]:
    """The parts of a key that do not come from the model."""
    compilers = _COMPILERS | back_end_of(spec).compilers()
    return {
        "gradkiln source": _source_digest(),
        "gradkiln version": __version__,
        "system": platform.system(),
        "Python version": platform.python_version(),
        **{f"{name} version": _version(name, module) for name, module in compilers.items()},
        **{f"target {name}": str(value) for name, value in dataclasses.asdict(spec).items()},
    }


@functools.cache
def _source_files() -> list[Path]:
    """Whatever their suffix, but for bytecode and an editor's hidden files."""
    found = []
    for package in PACKAGES:
        for folder, folders, names in os.walk(ROOT / package):
            folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
            found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found, key=str)


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in _source_files():
        digest.update(str(file).removeprefix(str(ROOT)).encode() + b"\0" + file.read_bytes() + b"\0")
    return digest.hexdigest()


def source_changed() -> bool:
    """Whether gradkiln was edited or upgraded under this process, which may then run parts of both."""
    try:
        return any(_IMPORTED <= os.stat(file).st_ctime <= time.time() for file in _source_files())
    except OSError:
        return True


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
