"""Writes docs/reference/imported-operators.md from the importers' tables."""

import collections
import textwrap
from collections.abc import Iterable
from pathlib import Path

import torch

import gradkiln.frontend.importers.pytorch.trace  # noqa: F401 (it defines the importer's own operators)
from gradkiln.frontend.importers.onnx.graph import NEWEST_OPSET
from gradkiln.frontend.importers.onnx.operators import CONVERTERS as ONNX
from gradkiln.frontend.importers.pytorch.aten.table import CONVERTERS as ATEN

PAGE = Path(__file__).parent / "reference" / "imported-operators.md"

TEXT = """\
# Imported operators

What [`gk.from_torch` and `gk.load_onnx`](../guide/importing.md) read. A listed operator may still be
refused for a setting that has no equivalent, and the error names it.
`python docs/generate_imported_operators.py` writes this page.

## PyTorch

These {aten_count} operators of ATen are read directly, in the overloads shown, or else in the default one.
So is any operator that PyTorch decomposes into them, which covers most of the rest, and their forms that
work in place.

{aten}

## ONNX

These {onnx_count} operators are read directly, in operator sets up to {opset}. So are `If`, `Scan`, a
file's own functions, and any operator that the standard defines as a function of these.

{onnx}
"""


def _by_letter(entries: Iterable[tuple[str, str]]) -> str:
    letters = collections.defaultdict(list)
    for name, note in sorted(entries, key=lambda entry: (entry[0].strip("_").lower(), entry)):
        letters[name.strip("_")[0].lower()].append(f"`{name}`{note}")
    items = (f"- {', '.join(names)}" for names in letters.values())
    return "\n".join(textwrap.fill(item, 125, subsequent_indent="  ") for item in items)


def render() -> str:
    overloads = collections.defaultdict(list)
    for name, _, overload in (key.partition(".") for key in sorted(ATEN)):
        if not hasattr(torch.ops.gradkiln, name):
            overloads[name].append(overload)
    notes = {name: "" if each == ["default"] else f" ({', '.join(each)})" for name, each in overloads.items()}
    return TEXT.format(
        aten_count=len(notes),
        aten=_by_letter(notes.items()),
        onnx_count=len(ONNX),
        onnx=_by_letter((name, "") for name in ONNX),
        opset=NEWEST_OPSET,
    )


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
