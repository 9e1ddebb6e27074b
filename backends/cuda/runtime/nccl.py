"""NCCL, NVIDIA's library of collectives."""

import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ....ir.support.errors import DeviceError
from ...runtime import Region

# The first that was built for CUDA 13.
_OLDEST = 22700
_FILE = "libnccl.so.2"
_SUCCESS, _IN_PROGRESS = 0, 7
_FLOAT32, _SUM = 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


_REDUCTION = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_SIGNATURES: dict[str, Sequence[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclCommGetAsyncError": [c_void_p, POINTER(c_int)],
    "ncclGetLastError": [c_void_p],
    "ncclAllReduce": _REDUCTION,
    "ncclReduceScatter": _REDUCTION,
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
}


def _path() -> str:
    """NVIDIA's wheel comes before the system's library."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or ()
    return next((str(path) for each in folders if (path := Path(each, "nccl", "lib", _FILE)).exists()), _FILE)


def _install() -> str:
    """The wheels for CUDA 12 and 13 write the same files, so a second would break a PyTorch that has one."""
    from importlib import metadata

    majors = [major for major in (12, 13) if any(metadata.distributions(name=f"nvidia-nccl-cu{major}"))]
    majors += [int(each.version.split(".")[0]) for each in metadata.distributions(name="cuda-bindings")]
    return f"pip install nvidia-nccl-cu{majors[0] if majors else 13}"


@functools.cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(_path())
    except OSError as error:
        raise DeviceError(f"NCCL cannot be loaded ({error}): {_install()}") from None
    if (found := _version_of(library)) < _OLDEST:
        raise DeviceError(
            f"NCCL is {_dotted(found)}, but must be {_dotted(_OLDEST)} or later: {_install()} --upgrade"
        )
    for name, types in _SIGNATURES.items():
        getattr(library, name).argtypes = types
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library


def _version_of(library: Any) -> int:
    code = c_int()
    library.ncclGetVersion(ctypes.pointer(code))
    return code.value


def _dotted(code: int) -> str:
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def version() -> str:
    return _dotted(_version_of(_library()))


def _checked(status: int) -> None:
    if status != _SUCCESS:
        texts = _library().ncclGetErrorString(status), _library().ncclGetLastError(None)
        raise DeviceError(
            "NCCL failed: " + ": ".join(text.decode(errors="replace") for text in texts if text)
        )


def unique_id() -> bytes:
    """One rank makes it, and all need it to find each other."""
    made = _UniqueId()
    _checked(_library().ncclGetUniqueId(ctypes.pointer(made)))
    return bytes(made)


def card_of(device: Any) -> str:
    """The card's UUID. Its number says nothing, since each rank may be shown other cards."""
    from .driver import as_in_13, checked

    return bytes(checked(as_in_13("cuDeviceGetUuid")(device._context.device)).bytes).hex()


def _address(region: Region) -> int:
    return region.memory.handle + region.offset


class Communicator:
    """Making one waits for all the ranks. It lasts as long as the process.

    NCCL would not destroy it before every graph that holds its kernels has gone.
    """

    def __init__(self, device: Any, identity: bytes, rank: int, size: int) -> None:
        self._library, self._context, self._handle = _library(), device._context, c_void_p()
        # NCCL lets only one thread at a time use it.
        self._lock = threading.Lock()
        # It would share a captured call's memory with the other cards, which needs an allocator of its own.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        with self._context:
            unique = _UniqueId.from_buffer_copy(identity)
            _checked(self._library.ncclCommInitRank(ctypes.pointer(self._handle), size, unique, rank))

    def queue(self, collective: str, sent: Sequence[Region], received: Sequence[Region], stream: Any) -> None:
        """On the device's own stream, if that is None."""
        library = self._library
        where = self._handle, int(self._context.stream if stream is None else stream)
        with self._lock, self._context:
            if collective == "all_reduce":
                # The gaps between the bucket's tensors hold zeros, and keep them.
                bucket = Region(sent[0].memory, 0, sent[0].memory.nbytes, True)
                start = _address(bucket)
                _checked(library.ncclAllReduce(start, start, bucket.nbytes // 4, _FLOAT32, _SUM, *where))
                return
            _checked(library.ncclGroupStart())
            try:
                for source, target in zip(sent, received, strict=True):
                    ends = _address(source), _address(target)
                    if collective == "reduce_scatter":
                        _checked(library.ncclReduceScatter(*ends, target.nbytes // 4, _FLOAT32, _SUM, *where))
                    else:
                        _checked(library.ncclAllGather(*ends, source.nbytes // 4, _FLOAT32, *where))
            finally:
                ended = library.ncclGroupEnd()
            _checked(ended)

    def check(self) -> None:
        """Raises if NCCL has met an error in the background, after which its kernels never finish."""
        status = c_int()
        with self._lock:
            _checked(self._library.ncclCommGetAsyncError(self._handle, ctypes.pointer(status)))
        if status.value != _IN_PROGRESS:
            _checked(status.value)
