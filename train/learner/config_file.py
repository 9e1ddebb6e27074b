"""Reading JSON and TOML settings however an editor saved them."""

import contextlib
import io
import json
import numbers
import re
import tomllib
from collections.abc import Iterable
from typing import Any

from ...ir.support.errors import DataError
from ...ir.support.limits import MOST_NESTING, check_nesting, check_size

MOST_BYTES = 2**20

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# tomllib's time and memory grow with the square of a key's parts.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MOST_NESTING}}}", re.MULTILINE)
# So does hjson's time with the square of a line's length.
_MOST_JSON_LINE = 2**13


def decode(raw: str | bytes) -> str:
    if len(raw) > MOST_BYTES:
        raise DataError(f"it is too long for a config, past the limit of {MOST_BYTES:,} bytes")
    # Every setting is ASCII, so bytes of another code page can only be in comments, or be refused later.
    text = raw if isinstance(raw, str) else raw.decode(json.detect_encoding(raw), errors="replace")
    return io.StringIO(text.strip("\ufeff\x1a").replace("\xa0", " "), newline=None).read()


def parse(text: str, kind: str, source: str) -> dict[str, Any]:
    """`kind` is "JSON", which may have comments and trailing commas, or "TOML"."""
    if not text.strip():
        raise DataError(f"{source} is empty")
    if kind == "TOML" and _DEEP_KEY.search(text):
        raise DataError(f"{source} has a key that is nested past the limit of {MOST_NESTING} levels")
    try:
        found = _lenient_json(text) if kind == "JSON" else tomllib.loads(text)
        check_nesting(found)
    except IndexError:
        raise DataError(f"{source} is not valid {kind}: it ends inside a comment or a string") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{source} is not valid {kind}: {error}") from None
    if not isinstance(found, dict):
        raise DataError(f"{source} must hold one object of settings, but holds a {type(found).__name__}")
    return found


def _lenient_json(text: str) -> Any:
    import hjson

    check_size(max(map(len, text.split("\n"))), _MOST_JSON_LINE, "a line")
    return hjson.loads(text, object_pairs_hook=settings)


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
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    whole = isinstance(value, numbers.Real) and not isinstance(value, int) and float(value).is_integer()
    return int(value) if whole and abs(value) < 2**53 else value


def as_truth(value: Any) -> Any:
    return _TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value


def means_none(value: Any) -> bool:
    named = isinstance(value, str) and value.strip().lower() in ("none", "null")
    return named or value is None or as_truth(value) is False
