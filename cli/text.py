"""Tables and quantities for a terminal, and the JSON that stands in for them."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from ..ir.plan import Dispatch, counted
from ..ir.support.origins import place, printable
from ..ir.types import Origin

_MOST_PLACES = 6


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document instead of text")


def print_json(**fields: Any) -> None:
    print(json.dumps({"version": 1, **fields}, indent=2))


def size(nbytes: int) -> str:
    power = min(4, max(nbytes.bit_length() - 1, 0) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def count(number: float) -> str:
    """`12.8M`"""
    power = sum(number >= 999.5 * 1000**n for n in range(4))
    return f"{number / 1000**power:.3g}{('', 'k', 'M', 'G', 'T')[power]}"


def places(origins: Sequence[Origin]) -> str:
    more = f" and {len(origins) - _MOST_PLACES} more" * (len(origins) > _MOST_PLACES)
    return ", ".join(map(place, sorted(origins)[:_MOST_PLACES])) + more


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns are set to the right, except the last. Cells beyond the headings go on lines below that one."""
    last = len(headings) - 1
    widths = [max(len(row[n]) for row in (headings, *rows)) for n in range(last)]
    for row in (headings, *rows):
        lead = "".join(cell.rjust(width) + "  " for cell, width in zip(row, widths, strict=False))
        print(lead + printable(row[last]))
        for line in filter(None, row[last + 1 :]):
            print(" " * len(lead) + printable(line))


def dispatch_cells(dispatch: Dispatch, origins: Sequence[Origin]) -> list[str]:
    """The end of a table's row: a line for each kernel in the dispatch, and one for the user's lines."""
    kernels = zip(dispatch.label.split(" + "), dispatch.operators, strict=True)
    lines = [f"{label}: {counted(operators)}" for label, operators in kernels]
    return [*lines, f"  at {places(origins)}" if origins else ""]


def dispatch_fields(dispatch: Dispatch) -> dict[str, Any]:
    return {
        "kernel": dispatch.kernel,
        "label": dispatch.label,
        "operators": dispatch.operators,
        "lines": [origin._asdict() for origin in dispatch.origins],
        "bytes": dispatch.nbytes,
        "flops": dispatch.flops,
    }
