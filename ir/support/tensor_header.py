"""Where a safetensors file's tensors lie. The library does not say, and has no NumPy type for bfloat16."""

import json
from typing import Any, BinaryIO

METADATA = "__metadata__"


def read_entries(file: BinaryIO) -> tuple[dict[str, Any], dict[str, str], int]:
    """Each tensor's entry, the metadata, and the position that the entries' offsets count from.

    The library checks them against the file, and raises its SafetensorError if that is damaged.
    """
    import safetensors

    with safetensors.safe_open(file.name, "np"):
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return entries, entries.pop(METADATA, None) or {}, file.tell()
