"""Holding back Ctrl-C and SIGTERM until a checkpoint has been written."""

import signal
import threading
from typing import Any

from ..distributed.ranks import Ranks


class Interrupts:
    """Inside, the first signal is only noted in `caught`. It takes its usual course on the way out.

    A second Ctrl-C does so at once, for those who cannot wait. No other repeat does: schedulers signal every
    process of a job, and launchers pass their own copy on.
    """

    def __init__(self, wanted: bool, ranks: Ranks) -> None:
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

    def _note(self, number: int, _: object) -> None:
        if self.caught is None:
            self.caught = number
        elif number == signal.SIGINT and self._ranks and self._ranks.size == 1:
            self.caught = number
            self._pass_on()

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
