"""What a run of the tuner found."""

from dataclasses import dataclass
from typing import Any

from ...train.build.variants import DEFAULT

_MOST_ROWS = 30


@dataclass(frozen=True)
class KernelResult:
    """Times are for one launch on its own, or None if not measured. `settings` is None for the default."""

    key: str
    label: str
    operators: list[str]
    count: int
    default_us: float | None
    tuned_us: float | None
    default_settings: dict[str, Any]
    settings: dict[str, Any] | None
    tried: int
    candidates: int


@dataclass(frozen=True)
class FailedCandidate:
    kernel: str
    settings: dict[str, Any]
    failure: str


@dataclass(frozen=True)
class TuneReport:
    """default_us, tuned_us  the whole step with no records, and with them; None if it was never timed
    variant               the way of fusing that builds now use
    variants              each other way that was timed, as a ratio to the best before it
    trials, resumed       candidates measured by this run, and by earlier ones
    """

    device: str
    records: str
    seconds: float
    interrupted: bool
    default_us: float | None
    tuned_us: float | None
    variant: str
    variants: dict[str, float]
    trials: int
    resumed: int
    kernels: list[KernelResult]
    failures: list[FailedCandidate]

    @property
    def speedup(self) -> float:
        return self.default_us / self.tuned_us if self.default_us and self.tuned_us else 1.0

    def __str__(self) -> str:
        if self.default_us is None:
            return f"nothing was tuned: the run ended after {self.seconds:.1f} s, before the step was timed"
        rows = [("kernel", "count", "before", "after", "tried", "settings")]
        for k in self.kernels[:_MOST_ROWS]:
            settings = " ".join(f"{name}={_short(value)}" for name, value in (k.settings or {}).items())
            times = duration(k.default_us), duration(k.tuned_us)
            rows.append((k.label, str(k.count), *times, f"{k.tried}/{k.candidates}", settings or "default"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last])
            for first, *middle, last in rows
        ]
        if len(self.kernels) > _MOST_ROWS:
            lines.append(f"... and {len(self.kernels) - _MOST_ROWS} smaller kernels")
        variant = "" if self.variant == DEFAULT else f", fused with {self.variant!r}"
        return "\n".join(
            [
                *lines,
                "",
                f"step on {self.device}: {duration(self.default_us)} before, {duration(self.tuned_us)} after "
                f"({self.speedup:.2f}x){variant}",
                f"{self.trials} trials in {self.seconds:.1f} s, {self.resumed} earlier; "
                f"{len(self.failures)} candidates failed",
                f"records: {self.records}",
            ]
        )


def duration(us: float | None) -> str:
    if us is None:
        return "-"
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.2f} ms"


def _short(value: Any) -> str:
    return ",".join(map(_short, value)) if isinstance(value, list) else str(value).lower()
