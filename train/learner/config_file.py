"""Reading JSON and TOML settings however an editor saved them."""

import codecs
import json
import numbers
import re
import tomllib
from collections.abc import Iterable
from typing import Any

from ...ir.support.errors import DataError
from ...ir.support.limits import MOST_NESTING, check_nesting

MOST_BYTES = 2**20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# A string or a comment that is never closed matches too, or the search would start again inside it.
_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
_COMMENT = re.compile(rf"{_STRING}|(?://|#).*|/\*[\s\S]*?(?:\*/|\Z)")
# tomllib's time and memory grow with the square of a key's parts.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MOST_NESTING}}}", re.MULTILINE)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def decode(raw: str | bytes) -> str:
    if len(raw) > MOST_BYTES:
        raise DataError(f"it is too long for a config, past the limit of {MOST_BYTES:,} bytes")
    if isinstance(raw, bytes):
        encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
        if encoding is None and b"\0" in raw[:2]:
            encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
        # Every setting is ASCII, so bytes of another code page can only be in comments, or be refused later.
        raw = raw.decode(encoding or "utf-8", errors="replace")
    lines = raw.lstrip("\ufeff").rstrip("\x1a").replace("\xa0", " ").split("\n")
    return "\n".join(line.rstrip("\r") for line in lines).replace("\r", "\n")


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces take the place of what is no string, so that errors still name the right line and column."""
    return pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)


def parse(text: str, kind: str, source: str) -> dict[str, Any]:
    """`kind` is "JSON", which may have comments and trailing commas, or "TOML"."""
    if not text.strip():
        raise DataError(f"{source} is empty")
    if kind == "JSON":
        text = _blanked(_TRAILING_COMMA, _blanked(_COMMENT, text))
    elif _DEEP_KEY.search(text):
        raise DataError(f"{source} has a key that is nested past the limit of {MOST_NESTING} levels")
    try:
        found = json.loads(text, object_pairs_hook=settings) if kind == "JSON" else tomllib.loads(text)
        check_nesting(found)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not valid {kind}: {error}") from None
    if not isinstance(found, dict):
        raise DataError(f"{source} must hold one object of settings, but holds a {type(found).__name__}")
    return found


def settings(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """With each key in lower case and underscores."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        name = re.sub(r"[-\s]+", "_", str(key).strip().lower())
        if name in found:
            raise DataError(f"the setting {name!r} is given twice")
        found[name] = value
    return found


def as_number(value: Any) -> Any:
    """A number written as text becomes that number. What is no number is returned for its field to refuse."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    whole = isinstance(value, numbers.Real) and not isinstance(value, int) and float(value).is_integer()
    return int(value) if whole and abs(value) < 2**53 else value


def as_truth(value: Any) -> Any:
    return _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value


def means_none(value: Any) -> bool:
    named = isinstance(value, str) and value.strip().lower() in ("none", "null")
    return named or value is None or as_truth(value) is False
