"""What a running fit shows: a live bar on a terminal, and log lines elsewhere."""

import logging
from collections.abc import Mapping, Sequence

from ....ir.support.progress import Bar
from .summary import number

log = logging.getLogger("gradkiln.fit")


class View:
    def __init__(self, bar: Bar, silent: bool) -> None:
        self._bar, self._silent = bar, silent
        self.live = bar.visible
        self._metrics = ""

    def say(self, line: str) -> None:
        if self.live:
            self._bar.print(line)
        elif not self._silent:
            log.info("%s", line)

    def logged_steps(self, epoch: int, steps: Sequence[int], losses: Sequence[float]) -> None:
        if not self.live and log.isEnabledFor(logging.INFO):
            for step, loss in zip(steps, losses, strict=True):
                log.info("epoch %d, %d steps in all: loss %.6g", epoch, step, loss)

    def advance(self, epoch: int, steps: int, loss: float) -> None:
        if self.live:
            note = f"loss {number(loss)}{self._metrics}"
            self._bar.show(steps, description=f"Epoch {epoch}", note=note)

    def metrics(self, values: Mapping[str, float]) -> None:
        """The line has room for one beside the loss."""
        self._metrics = "".join(f"  {name} {number(values[name])}" for name in list(values)[:1])

    def validating(self) -> None:
        self._bar.show(note="validating")
