"""Writing a Session's weights into a folder, one tensor at a time and all files or none."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.graph import Graph
from ...ir.support.checks import type_name
from ...ir.support.errors import InputError, TrainingError
from ...ir.support.files import file_errors, replacing
from ...train.checkpoint.tensor_file import Tensors, write_tensors
from ...train.session import Session, engine_of, runner_of


def write_by_leader(session: Session, caller: str, write: Callable[[Graph], object]) -> None:
    """No step runs meanwhile. Every rank has the same weights, so one writes them."""
    if not isinstance(session, Session):
        advice = " Build one with gk.build_inference_session." * isinstance(session, Graph)
        raise InputError(f"{caller} needs a Session, but got {type_name(session)}.{advice}")
    with runner_of(session).backlog.lock:
        session.wait()
        engine = engine_of(session)
        engine.state.ranks.behind(caller, lambda: write(engine.graph))


def as_json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode()


def write_folder(folder: Path, small: Mapping[str, bytes], weights_file: str, tensors: Tensors) -> None:
    """No file is replaced until all are written."""

    def finite(name: str) -> np.ndarray:
        values = tensors[name]
        if not np.isfinite(values).all():
            raise TrainingError(f"{name!r} is not finite in {values.dtype}, so nothing is saved in {folder}")
        return values

    with file_errors(f"cannot write to {folder}"), contextlib.ExitStack() as files:
        for name, content in small.items():
            file = files.enter_context(replacing(folder / name))
            file.write(content)
            file.flush()
        file = files.enter_context(replacing(folder / weights_file))
        write_tensors(file, Tensors(tensors.outlines, finite), lambda _: {"format": "pt"})
