"""What the user is told when a module's forward pass fails under `torch.export`."""

import contextlib
import itertools
import logging
import os
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ....ir.support.origins import describe, printable
from ....ir.support.source_tree import PACKAGES, ROOT
from ..common.refusals import UnsupportedError, first_line
from .aten.nodes import own_line
from .branches import real_branch
from .shared_memory import shared_state
from .state_places import is_own_file
from .tensor_state import cumulative_norms

_NOT_THE_USERS = (contextlib.__file__, *(os.path.join(ROOT, each, "") for each in PACKAGES))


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


def _own_frames(_: object, frames: traceback.StackSummary) -> traceback.StackSummary:
    inside = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
    users = (x for x in inside if not x.filename.startswith(_NOT_THE_USERS))
    return traceback.StackSummary.from_list(
        x for x in users if x.name == "forward" or is_own_file(x.filename)
    )


@contextlib.contextmanager
def noting_own_lines() -> Iterator[None]:
    """PyTorch notes only the lines of functions named `forward`, which a loss is not."""
    with mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", _own_frames, create=True):
        yield


def failure_of_export(error: BaseException) -> str:
    stack = (*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__))
    frames = [(x.filename, x.lineno) for x in stack if not x.filename.startswith(_NOT_THE_USERS)]
    reason = f"torch.export failed: {first_line(error)}"
    if ".numpy()" in reason:
        reason = "it hands a tensor to NumPy, which a trace cannot follow: compute with PyTorch's operators"
    return f"{reason}\n  {printable(describe(own_line(frames)))}"


def cause_of(error: Exception, module: Any, written: list[str]) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    if branch := real_branch(error):
        return branch
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript is not supported: give the module that it was made from"
    if norms := cumulative_norms(module):
        return f"batch norm with momentum=None is not supported (at {norms[0]!r}): give it a number"
    if shared := shared_state(module, written):
        return shared
    return failure_of_export(error)
