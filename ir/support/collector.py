"""Keeping Python's cycle collector out of a build."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Programs and e-graphs are many small objects that live on, which it would scan again and again."""
    # If another thread's pause ended just now, disabling it here would be for good.
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
