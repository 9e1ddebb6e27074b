"""Keeping the outputs of one thread's step for it, when another thread steps before it has read them."""

import threading
import weakref

import numpy as np

from .arrays import from_bytes
from .engine import Engine


class Answers:
    """Each is given once. After that a thread sees the latest step, as one that only watches does."""

    def __init__(self) -> None:
        self.kept: weakref.WeakKeyDictionary[threading.Thread, dict[int, np.ndarray]] = (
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
                self.kept[last] = {
                    index: from_bytes(engine.device.read(held.memory), held.type)
                    for index, held in unread.items()
                }
            self.kept.pop(thread, None)
            self._thread = thread
        self._read.clear()

    def read(self, engine: Engine, index: int) -> np.ndarray:
        thread = threading.current_thread()
        if thread is self._thread:
            self._read.add(index)
        elif index in self.kept.get(thread, ()):
            engine.check_faults()
            return self.kept[thread].pop(index)
        return engine.read(engine.outputs[index])

    def may_repeat(self) -> bool:
        """Whether bare steps may pass it by: not while a thread that might make one has outputs kept."""
        return not self.kept or not any(kept and thread.is_alive() for thread, kept in self.kept.items())
