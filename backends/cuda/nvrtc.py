"""NVRTC, NVIDIA's run-time compiler. The driver decides which one: it loads no code from a later CUDA."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ...ir.support.errors import CompileError, DeviceError
from .versions import EXTRAS, newest_cuda

_INVALID_OPTION = 5

# Where each CUDA's wheel keeps it, under the `nvidia` package.
_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}


def _places(newest: int) -> Iterator[Path]:
    """The wheels' files, newest first, and then the names that the system may know."""
    package, majors = importlib.util.find_spec("nvidia"), [major for major in _FOLDERS if major <= newest]
    names = {n: f"nvrtc64_{n}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{n}" for n in majors}
    for major, name in names.items():
        for root in (package and package.submodule_search_locations) or ():
            folder = Path(root, _FOLDERS[major])
            yield from (*folder.glob(f"lib/{name}"), *folder.glob(f"bin/**/{name}"))
    yield from map(Path, names.values())


@functools.cache
def _library() -> Any:
    newest, errors = newest_cuda(), []
    for path in _places(newest):
        try:
            # NVRTC opens its built-in functions by name alone, which finds them only once they are loaded.
            for builtins in path.parent.glob("*nvrtc-builtins*") if path.is_absolute() else ():
                if builtins.name.startswith(("libnvrtc-builtins.so", "nvrtc-builtins64")):
                    ctypes.CDLL(str(builtins))
            library = ctypes.CDLL(str(path))
        except OSError as error:
            errors.append(error)
        else:
            library.nvrtcGetErrorString.restype = c_char_p
            return library
    raise DeviceError(f"NVRTC cannot be loaded ({errors[0]}); install gradkiln's `{EXTRAS[newest]}` extra")


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def _architectures() -> list[int]:
    count = c_int()
    _library().nvrtcGetNumSupportedArchs(byref(count))
    levels = (c_int * count.value)()
    _library().nvrtcGetSupportedArchs(levels)
    return list(levels)


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _library()[f"nvrtcGet{kind}Size"](program, byref(size))
    output = ctypes.create_string_buffer(size.value)
    _library()[f"nvrtcGet{kind}"](program, output)
    return output.raw


def compile_cubin(source: str, arch: str) -> bytes:
    """With IEEE division, square roots and denormals: no fast math."""
    nvrtc, program = _library(), c_void_p()
    status = nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        options = (c_char_p * 1)(f"--gpu-architecture={arch}".encode())
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status == _INVALID_OPTION:
            known = ", ".join(f"sm_{level}" for level in _architectures())
            raise DeviceError(
                "NVRTC {}.{} cannot compile for {}; it knows {}".format(*version(), arch, known)
            )
        if status:
            log = _output(program, "ProgramLog").decode(errors="replace").rstrip("\0")
            raise CompileError(f"NVRTC failed ({nvrtc.nvrtcGetErrorString(status).decode()}):\n{log[:4000]}")
        return _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
