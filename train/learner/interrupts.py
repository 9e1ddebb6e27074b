"""Holding back Ctrl-C and SIGTERM until a checkpoint has been written."""

import inspect
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..build.compiler import compile_ir
from ..distributed.ranks import Ranks


class Interrupts:
    """Inside, the first signal is only noted in `caught`. It takes its usual course on the way out.

    A second Ctrl-C does so at once, for those who cannot wait. No other repeat does: schedulers signal every
    process of a job, and launchers pass their own copy on.

    A compilation for one of `waiting` is `abandoned`, by an exception. Ranks finish theirs, to stay in step.
    """

    def __init__(self, wanted: bool, ranks: Ranks, *waiting: Callable[..., Any]) -> None:
        self._waiting, self.abandoned = {each.__code__ for each in waiting}, False
        self._ranks = ranks if wanted else None
        self._wanted = wanted and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}
        self.caught: int | None = None
        # What any of the ranks had caught when they last met.
        self.agreed: int | None = None

    def __enter__(self) -> "Interrupts":
        for number in (signal.SIGINT, signal.SIGTERM) if self._wanted else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def poll(self) -> bool:
        """Whether any rank has caught a signal. All of them ask together."""
        if self._ranks:
            self.agreed = max(self._ranks.meet("between the steps of a fit", self.caught or 0)) or None
        return self.agreed is not None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.caught is None:
            self.caught = number
            if self._ranks and self._ranks.size == 1 and self._only_compiles(frame):
                self.abandoned = True
                raise KeyboardInterrupt
        elif number == signal.SIGINT and self._ranks and self._ranks.size == 1:
            self.caught, self.abandoned = number, False
            self._pass_on()

    def _only_compiles(self, frame: FrameType | None) -> bool:
        """An import that was cut short would stay broken."""
        running = {each.f_code for each, _ in traceback.walk_stack(frame)}
        imports = any(code.co_filename.startswith("<frozen importlib") for code in running)
        compiles = inspect.unwrap(compile_ir).__code__ in running
        return compiles and not imports and not running.isdisjoint(self._waiting)

    def _pass_on(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        number, self.caught, self.agreed = self.caught or self.agreed, None, None
        if number is None:
            return
        if signal.getsignal(number) != signal.SIG_DFL:
            signal.raise_signal(number)
        # Not the default action, which would skip the clean-up that restores the terminal.
        raise SystemExit(128 + number)

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error is not None:
            self.caught = self.agreed = None
        self._pass_on()


class Interrupted(Exception):
    """Unwinds the loop once the checkpoint is safe."""
