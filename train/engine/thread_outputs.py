"""Keeping the outputs of one thread's step for it, when another thread steps before it has read them."""

import threading
import weakref

import numpy as np

from .arrays import from_bytes
from .engine import Engine


class ThreadOutputs:
    """Each is given once. After that a thread sees the latest step, as one that only watches does."""

    def __init__(self) -> None:
        self._any_kept = False
        self._kept: weakref.WeakKeyDictionary[threading.Thread, dict[int, np.ndarray]] = (
            weakref.WeakKeyDictionary()
        )
        # The thread that stepped last, and the outputs that it has read since.
        self._thread: threading.Thread | None = None
        self._read: set[int] = set()

    def before_step(self, engine: Engine) -> None:
        thread, last = threading.current_thread(), self._thread
        if thread is not last:
            unread = {index: held for index, held in engine.outputs.items() if index not in self._read}
            if last and last.is_alive() and unread:
                self._any_kept = True
                self._kept[last] = {
                    index: from_bytes(engine.device.read(held.memory), held.type)
                    for index, held in unread.items()
                }
            self._kept.pop(thread, None)
            self._thread = thread
        self._read.clear()

    def read(self, engine: Engine, index: int) -> np.ndarray:
        thread = threading.current_thread()
        if thread is self._thread:
            self._read.add(index)
        elif index in self._kept.get(thread, ()):
            engine.check_faults()
            return self._kept[thread].pop(index)
        return engine.read(engine.outputs[index])

    def may_repeat(self) -> bool:
        """Whether bare steps may pass it by: not while a thread that might make one has outputs kept."""
        if self._any_kept:
            self._any_kept = any(kept and thread.is_alive() for thread, kept in self._kept.items())
        return not self._any_kept
