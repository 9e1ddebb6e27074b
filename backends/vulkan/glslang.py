"""GLSL to SPIR-V, by the glslang library in the slangpy wheel. Nothing else of that wheel is loaded."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from ...ir.support.errors import CompileError, DeviceError

VARIABLE = "GRADKILN_VULKAN_ROUTE"
INSTALL_ADVICE = "pip install 'gradkiln[vulkan]'"

_COMPUTE_STAGE = 6
_Sink = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


class _Request(ctypes.Structure):
    """glslang_CompileRequest_1_2. Zeros ask for no optimisation, which would regroup arithmetic."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("begin", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("on_diagnostic", _Sink),
        ("diagnostic_context", ctypes.c_void_p),
        ("on_output", _Sink),
        ("output_context", ctypes.c_void_p),
        ("stage", ctypes.c_int),
        ("action", ctypes.c_uint),
        ("optimization", ctypes.c_uint),
        ("debugging", ctypes.c_uint),
        ("target", ctypes.c_char_p),
        ("spirv_version", ctypes.c_int * 3),
        ("entry_point", ctypes.c_char_p),
    )


@functools.cache
def library_path() -> Path | None:
    try:
        package = importlib.util.find_spec("slangpy")
    except ImportError:
        return None
    folders = package.submodule_search_locations or () if package else ()
    files = (file for folder in folders for file in sorted(Path(folder).glob("*slang-glslang*")))
    return next((file for file in files if file.suffix in (".so", ".dll", ".dylib")), None)


def prefers_spirv() -> bool:
    route = os.environ.get(VARIABLE, "").strip().lower()
    if route not in ("", "spirv", "wgpu"):
        raise DeviceError(f"{VARIABLE} must be spirv or wgpu, but is {route!r}")
    return route == "spirv" if route else library_path() is not None


@functools.cache
def _compiler() -> Callable[..., int]:
    if not (path := library_path()):
        raise DeviceError(f"making SPIR-V needs glslang: {INSTALL_ADVICE}")
    try:
        return ctypes.CDLL(str(path)).glslang_compile_1_2
    except (OSError, AttributeError) as error:
        raise DeviceError(f"glslang did not load ({error}): {VARIABLE}=wgpu does without it") from None


def compile_glsl(source: str) -> bytes:
    """Never on the main thread: the library calls back to Python, where Ctrl-C would lose the output."""
    text, output, messages = ctypes.create_string_buffer(source.encode()), bytearray(), bytearray()
    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"kernel",
        begin=ctypes.addressof(text),
        end=ctypes.addressof(text) + len(text) - 1,
        on_diagnostic=_Sink(lambda data, size, _: messages.extend(ctypes.string_at(data, size))),
        on_output=_Sink(lambda data, size, _: output.extend(ctypes.string_at(data, size))),
        stage=_COMPUTE_STAGE,
        spirv_version=(1, 5, 0),
    )
    if _compiler()(ctypes.byref(request)) or not output:
        raise CompileError(f"glslang refused a kernel: {messages.decode(errors='replace')[:2000]}")
    return bytes(output)
