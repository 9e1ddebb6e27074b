"""Limits that the readers of stored files share."""

import json
from typing import Any

MOST_NESTING = 32
_TOO_DEEP = f"it is nested past the limit of {MOST_NESTING} levels"


def check_size(nbytes: int, most: int, what: str) -> None:
    """Raises ValueError, which each reader words as its own error."""
    if nbytes > most:
        raise ValueError(f"{what} has {nbytes:,} bytes, past the limit of {most:,}")


def check_nesting(parsed: Any) -> None:
    """What only just passed the parser's recursion limit would pass it when it is shown or compared."""
    level = [parsed]
    for _ in range(MOST_NESTING + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        if not holders:
            return
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(_TOO_DEEP)


def parse_json(text: str | bytes) -> Any:
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    check_nesting(parsed)
    return parsed
