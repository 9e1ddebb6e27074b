"""What the user is told when a module's forward pass fails under `torch.export`."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from unittest import mock

from ....ir.support.origins import describe, printable
from ..common.refusals import first_line
from .aten.nodes import own_line


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback for each error that it is about to raise, and may print the graph so far."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        with mock.patch("torch.export._trace.print", lambda *_, **__: None, create=True):
            yield
    finally:
        logger.disabled = before


def failure_of_export(error: BaseException) -> str:
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    reason = f"torch.export failed: {first_line(error)}"
    if ".numpy()" in reason:
        reason = "it hands a tensor to NumPy, which a trace cannot follow: compute with PyTorch's operators"
    return f"{reason}\n  {printable(describe(own_line(x for x in frames if x[0] != contextlib.__file__)))}"
