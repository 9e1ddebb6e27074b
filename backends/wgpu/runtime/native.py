"""wgpu's C interface. Its Python classes take twice the host time and hide the shader options."""

import os
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

from ....ir.support.errors import DeviceError

__all__ = ["ffi", "lib", "owned", "require_owner", "string", "text"]

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def require_owner() -> None:
    """A driver's threads do not survive a fork, so a call from the child would hang or crash."""
    if _forked:
        raise DeviceError(
            "this process was forked after the GPU driver was loaded and cannot use it: "
            "start workers with multiprocessing's spawn method"
        )


def owned(handle: Any, release: Any) -> Any:
    """The handle, released with its last reference. wgpu keeps alive whatever queued work still uses."""
    return ffi.gc(handle, lambda handle: None if _forked else release(handle))


def text(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.data and view.length else ""


def string(data: bytes) -> dict[str, Any]:
    """A string view. The caller keeps the result for as long as a structure made from it is in use."""
    return {"data": ffi.new("char[]", data), "length": len(data)}
