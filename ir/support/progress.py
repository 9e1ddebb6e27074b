"""A progress bar on a terminal, and nothing elsewhere."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

# A terminal has room for one live display; a build in the middle of training borrows the trainer's.
_display: Any = None
_lock = threading.Lock()


def _forget_display() -> None:
    """The child of a fork lacks the thread that draws it, which may have held its locks."""
    global _display, _lock
    _display, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_display)


class Bar:
    def __init__(self, display: Any = None, task: Any = None) -> None:
        self._display, self._task = display, task
        self.visible = display is not None

    def show(self, advance: int = 0, **fields: str) -> None:
        """The fields are `description` and `note`."""
        if self._display:
            self._display.update(self._task, advance=advance, **fields)

    def print(self, line: str) -> None:
        """Leaves a line above the bar."""
        if self._display:
            self._display.console.print(line, markup=False, highlight=False)


@contextlib.contextmanager
def progress_bar(description: str, total: int | None, visible: bool = True, done: int = 0) -> Iterator[Bar]:
    global _display
    if not (visible and sys.stderr and sys.stderr.isatty()):
        yield Bar()
        return
    with _lock:
        display = _display = _display or _start()
        task = display.add_task(description, total=total, completed=done, note="")
    try:
        yield Bar(display, task)
    finally:
        with _lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()
                _display = None


def _start() -> Any:
    from rich import console, progress

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
    )
    display.start()
    return display
