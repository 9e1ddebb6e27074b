"""A fit's artifact folder: holding it against other fits, and refusing one with another fit's work."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ....ir.support.errors import DataError, InputError
from ....ir.support.files import file_errors, replacing
from ....ir.support.limits import parse_json
from ...checkpoint import contents
from ...checkpoint.upgrading import upgraded
from ...data.loader import DataLoader
from ...engine.engine import Engine
from ..reports.logs import EPOCHS_FILE
from ..settings import Settings
from .checkpoints import FOLDER, CheckpointFolder, Place
from .digests import Digest, differing, digest_of

MODEL_FILE, UNFINISHED_FILE, SUMMARY_FILE = "model.safetensors", "unfinished.safetensors", "summary.txt"
NEW_DATA = "new_data=True (--new-data)"

_DATA_FILE, _LOCK_FILE = "data.json", ".lock"


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when its process ends, however that happens."""
    import filelock

    lock = filelock.FileLock(folder / _LOCK_FILE, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Before training, so that nobody learns only afterwards that the model has nowhere to go.
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except filelock.Timeout:
        raise DataError(f"another fit is running in {folder}: wait for it, or use another folder") from None
    except OSError as error:
        raise DataError(f"cannot use {folder} as the artifact folder: {error.strerror or error}") from None
    try:
        yield
    finally:
        lock.release()


def other_data(path: Path, parts: list[str]) -> DataError:
    return DataError(
        f"{path} comes from a fit on other data (it differs in: {', '.join(parts)}). "
        f"Use another folder, or pass {NEW_DATA} to go on in this one"
    )


def checked_digest(
    folder: Path, settings: Settings, engine: Engine, loaders: Mapping[str, DataLoader]
) -> Digest:
    """That of the loaders' data, if the folder holds no other fit's work. A resume checks its checkpoint."""
    recorded = _recorded_data(folder / _DATA_FILE)
    data: Digest = {}
    for split, loader in loaders.items():
        expected = {part: value for part, value in recorded.items() if part.startswith(split)}
        data |= digest_of(loader, split, settings.data_input, settings.label_input, expected)
    compared = {} if settings.new_data else data
    _check_model(folder, engine, differing(recorded, compared))
    checkpoints = CheckpointFolder(folder, 1)
    latest = checkpoints.latest()
    if not (settings.keep and latest) and (path := latest or checkpoints.best).is_file():
        _check_checkpoint(path, engine, compared)
    return data


def _check_model(folder: Path, engine: Engine, other_parts: list[str]) -> None:
    """Refuses unless the folder's model, if it has one, is that of an earlier run of this fit."""
    path = folder / MODEL_FILE
    if not path.is_file():
        return
    _read_fitting(path, engine)
    if not any((folder / name).exists() for name in (_DATA_FILE, EPOCHS_FILE, FOLDER)):
        raise DataError(f"{path} was not written by a fit, and this one would replace it: use another folder")
    if other_parts:
        raise other_data(path, other_parts)


def _check_checkpoint(path: Path, engine: Engine, data: Digest) -> None:
    if parts := differing(Place.of(_read_fitting(path, engine), path).data, data):
        raise other_data(path, parts)


def _read_fitting(path: Path, engine: Engine) -> contents.Checkpoint:
    try:
        saved = contents.read(path)
    except DataError as error:
        raise DataError(f"{error}. Move it away, or use another folder") from None
    if problems := contents.misfits(engine.state, upgraded(engine, saved)):
        raise DataError(f"{path} is another model's, so use another folder:\n  " + "\n  ".join(problems))
    return saved


def _recorded_data(path: Path) -> Digest:
    try:
        return dict(parse_json(path.read_text(encoding="utf-8")))
    except FileNotFoundError:
        return {}
    except (OSError, InputError, TypeError, ValueError) as error:
        raise DataError(f"cannot read {path}: {error}. Remove it, or use another folder") from None


def record_data(folder: Path, data: Digest) -> None:
    """The model's file holds weights alone, so what they were trained on is kept beside it."""
    with file_errors(f"cannot write {folder / _DATA_FILE}"), replacing(folder / _DATA_FILE) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")
