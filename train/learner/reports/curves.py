"""A picture of a fit's curves."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....ir.support.files import replacing
from ..history import TRAIN, VALID, EpochRecord
from .logs import CURVES_FILE, read_steps

log = logging.getLogger("gradkiln")

_COLOURS = {TRAIN: "#1f77b4", VALID: "#e6550d"}
_MOST_POINTS = 1000
_MOST_MARKED = 40


def draw_curves(folder: Path, history: Sequence[EpochRecord], best: EpochRecord | None) -> None:
    """One panel for the loss by step, and one for each metric by epoch."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    names = list(dict.fromkeys(name for record in history for _, name in record.columns()))
    steps = np.array(list(read_steps(folder))).reshape(-1, 3)
    count = len(names) + bool(len(steps))
    if not count:
        return
    across = 2 if count == 4 else min(count, 3)
    down = -(-count // across)
    figure = Figure(figsize=(4.4 * across, 3.2 * down), dpi=110, layout="constrained")
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    if len(steps):
        points = np.array([part.mean(0) for part in np.array_split(steps, min(len(steps), _MOST_POINTS))])
        panels[0].plot(points[:, 0], points[:, 2], color=_COLOURS[TRAIN], linewidth=0.7)
        panels.pop(0).set(title="loss by step", xlabel="step")
    for panel, name in zip(panels, names, strict=True):
        for split, colour in _COLOURS.items():
            shown = [(r.epoch, r.columns()[split, name]) for r in history if (split, name) in r.columns()]
            if shown:
                marker = "o" if len(shown) <= _MOST_MARKED else ""
                panel.plot(*zip(*shown, strict=True), marker=marker, markersize=4, color=colour, label=split)
        if best:
            panel.axvline(best.epoch, color="grey", linestyle=":", label="best epoch")
        panel.set_title(name, parse_math=False)
        panel.set_xlabel("epoch")
        panel.legend(frameon=False, fontsize="small")
    try:
        with replacing(folder / CURVES_FILE) as file:
            figure.savefig(file, format="png")
    except OSError as error:
        log.warning("cannot write %s: %s", folder / CURVES_FILE, error)
