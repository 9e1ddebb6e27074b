"""How the user's line is shown in a message."""

import linecache
import os

from ..types import Origin


def place(origin: Origin) -> str:
    return f"{os.path.basename(origin.file)}:{origin.line}"


def describe(origin: Origin | None) -> str:
    """`at model.py:14: logits = h @ w2`, without the text where the source cannot be read."""
    if origin is None:
        return "at an unknown line"
    text = linecache.getline(origin.file, origin.line).strip()
    return f"at {place(origin)}" + (f": {text}" if text else "")


def printable(text: str) -> str:
    """With escapes for whatever could move a terminal's cursor, or cannot be encoded."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
