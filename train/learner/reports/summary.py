"""A fit in words: lines for each epoch, and the closing table."""

import math
from collections.abc import Sequence

from ..history import TRAIN, VALID, EpochRecord

_SHORT = {"learning_rate": "lr {}", "throughput": "{} samples/s"}


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e10 else f"{value:.4g}"


def epoch_lines(record: EpochRecord) -> list[str]:
    def shown(name: str, value: float) -> str:
        return _SHORT[name].format(number(value)) if name in _SHORT else f"{name} {number(value)}"

    return [
        f"epoch {record.epoch} {split}: {', '.join(shown(*pair) for pair in values.items())}"
        for split, values in ((TRAIN, record.train), (VALID, record.valid))
        if values
    ]


def closing_summary(history: Sequence[EpochRecord], notes: Sequence[str]) -> str:
    if not history:
        return "\n".join(["Trained no epochs.", *notes])
    seconds = sum(record.seconds for record in history)
    took = f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.1f} min"
    epochs = f"{len(history)} epoch{'s' * (len(history) > 1)}"
    rows = [["metric", "split", "last", "min", "epoch", "max", "epoch"]]
    keys = list(dict.fromkeys(key for record in history for key in record.columns()))
    names = [name for _, name in keys]
    for split, name in sorted(keys, key=lambda key: names.index(key[1])):
        seen = [(r.columns()[split, name], r.epoch) for r in history if (split, name) in r.columns()]
        ranked = [pair for pair in seen if not math.isnan(pair[0])] or seen
        extremes = (pick(ranked, key=lambda pair: pair[0]) for pick in (min, max))
        cells = (cell for value, epoch in extremes for cell in (number(value), str(epoch)))
        rows.append([name, split, number(seen[-1][0]), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = (
        "  ".join((str.ljust if n < 2 else str.rjust)(cell, widths[n]) for n, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(
        [f"Trained {epochs}, {history[-1].step:,} steps, in {took}.", "", *table, "", *notes]
    ).rstrip()
