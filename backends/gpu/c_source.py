"""A device function as CUDA C, by TVM's generator. GLSL is made from that too."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import tvm

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment_lock = threading.Lock()


@contextlib.contextmanager
def _source_only() -> Iterator[None]:
    """Where TVM finds a driver it would compile the source itself, with fast math."""
    with _environment_lock:
        before = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            del os.environ[_SOURCE_ONLY]
            os.environ.update({} if before is None else {_SOURCE_ONLY: before})


def c_source(name: str, function: Any, target: Any) -> str:
    """Never on the main thread: TVM calls back to Python, where Ctrl-C would corrupt its heap."""
    with _source_only():
        built = tvm.get_global_func("target.build.cuda")(tvm.IRModule({name: function}), target)
        source: str = built.inspect_source("cuda")
    return source[source.rindex('extern "C" __global__') :]
