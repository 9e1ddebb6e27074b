"""wgpu's C interface. Its Python classes take twice the host time and hide the shader options."""

from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

from ...shaders.forks import is_forked

__all__ = ["ffi", "lib", "owned", "string", "text"]


def owned(handle: Any, release: Any) -> Any:
    """The handle, released with its last reference. wgpu keeps alive whatever queued work still uses."""
    # At exit this file's names are gone before the last handles are.
    return ffi.gc(handle, lambda handle, forked=is_forked: None if forked() else release(handle))


def text(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.data and view.length else ""


def string(data: bytes) -> dict[str, Any]:
    """A string view. The caller keeps the result for as long as a structure made from it is in use."""
    return {"data": ffi.new("char[]", data), "length": len(data)}
