"""What the readers of .npy and .npz files share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...ir.support.errors import DataError

_MOST_BYTES = 64 * 2**30


@contextlib.contextmanager
def numpy_errors(path: Path) -> Iterator[None]:
    """Turns what NumPy raises on reading `path` into a DataError. An OSError passes."""
    try:
        yield
    except (DataError, OSError):
        raise
    except MemoryError as error:
        raise DataError(f"{path} is damaged, or too large for this machine's memory: {error}") from None
    # NumPy passes on whatever its decompressors, Python's tokenizer and Python's parser raise.
    except Exception as error:
        if "pickle" in str(error):
            raise DataError(f"{path} holds Python objects, which are never unpickled: save numbers") from None
        raise DataError(f"{path} is damaged: {error}") from None


def check_unpacked_size(archive: Any, path: Path) -> None:
    size = sum(member.file_size for member in archive.zip.infolist())
    if size > _MOST_BYTES:
        raise DataError(f"{path} unpacks to {size:,} bytes, past the limit of {_MOST_BYTES:,}")
