"""Which CUDA this machine's driver is for. Asking needs neither the bindings nor a GPU."""

import ctypes
import sys

# gradkiln's extra for each major version.
EXTRAS = {13: "cuda", 12: "cuda12"}


def driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int:
    """As CUDA numbers it, such as 12040 for 12.4, or 0 without a driver."""
    version = ctypes.c_int()
    if library := driver_library():
        library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def newest_cuda() -> int:
    """The major version whose packages suit the driver. Without one, code is made for the newest."""
    return 12 if 0 < driver_version() < 13000 else 13


def cuda_compilers() -> dict[str, str]:
    return {"nvidia-cuda-nvrtc" if newest_cuda() == 13 else "nvidia-cuda-nvrtc-cu12": "cuda"}


def overlaps_launches(arch: str) -> bool:
    """Whether a kernel can be launched before those that it depends on have finished."""
    return int(arch.removeprefix("sm_")) >= 90
