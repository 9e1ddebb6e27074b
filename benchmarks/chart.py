"""Draws the chart of docs/benchmarks.md from a file that `benchmarks.training.imported --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results" / "imported.jsonl"
CHART = Path(__file__).parents[1] / "docs" / "imported-suite.svg"
_COLOUR = "#c8501e"


def draw(results: Path) -> Figure:
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    rows = sorted((row for row in rows if "ratio" in row), key=lambda row: row["ratio"])
    if not rows:
        raise SystemExit(f"{results} has no step that was timed beside PyTorch's")
    panels = {"Speed: PyTorch's time over gradkiln's": [row["ratio"] for row in rows]}
    if all("pytorch_mib" in row for row in rows):
        panels["Memory: gradkiln's over PyTorch's"] = [row["mib"] / row["pytorch_mib"] for row in rows]
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle(f"A training step on {rows[0]['card']}")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for panel, (title, values) in zip(axes, panels.items(), strict=True):
        bars = panel.barh([row["workload"] for row in rows], values, color=_COLOUR)
        panel.bar_label(bars, fmt="%.2f", padding=-28, color="white")
        panel.axvline(1, color="black", linewidth=1)
        panel.set_title(title, fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS)
    parser.add_argument("--output", type=Path, default=CHART, help="an SVG file")
    args = parser.parse_args()
    # The same results then give the same file.
    matplotlib.rcParams.update({"svg.hashsalt": "gradkiln", "svg.fonttype": "none"})
    draw(args.results).savefig(args.output, format="svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
