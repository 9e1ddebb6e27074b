"""Time each kernel of a model's step on the device, and show how they overlap."""

import argparse
import math
import textwrap
from typing import Any

import numpy as np

from ..backends.runtime import Ceilings
from ..ir.support.errors import InputError
from ..ir.support.origins import printable
from ..tools.profile import profiler
from ..tools.profile.ceilings import ceilings_of
from ..tools.profile.step_profile import StepProfile, first_step, profile_step
from ..tools.profile.timeline import lanes
from ..train.build.sessions import build_engine
from ..train.engine import trace
from ..train.session import Session, engine_of
from . import text
from .model import add_model_arguments, add_tuning_argument, model_of

EXAMPLES = """\
gradkiln profile mnist
gradkiln profile model.py:build --device cuda --optimizer adamw --size batch=64
gradkiln profile model.py:build --inference --json > profile.json
gradkiln profile chargpt --top 5 --trace chargpt.json"""

_TIMELINE_COLUMNS = 100
_TRACED_SUBMISSIONS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_tuning_argument(parser)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to measure (default: 1)")
    parser.add_argument(
        "--top", type=int, default=20, metavar="N", help="rows to show; 0 for all (default: 20)"
    )
    parser.add_argument("--dispatches", action="store_true", help="a row for each dispatch, not each kernel")
    parser.add_argument(
        "--trace", metavar="FILE", help="also write a Perfetto trace of the build and some steps"
    )
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds <= 600:
        raise InputError(f"--seconds takes a number above 0 and up to 600, but got {arguments.seconds:g}")
    if arguments.top < 0:
        raise InputError(f"--top takes a number of rows, or 0 for all, but got {arguments.top}")
    model = model_of(arguments)
    own_trace = arguments.trace is not None and trace.current is None
    if own_trace:
        profiler.init()
    with Session(build_engine(model.graph, model.keywords, model.training)) as session:
        bound = first_step(session, model.sizes)
        if arguments.trace is not None:
            for _ in range(_TRACED_SUBMISSIONS * bound.replay.most):
                session.step()
            session.wait()
            profiler.save(arguments.trace, stop=own_trace)
        with trace.paused():
            profile, ceilings = profile_step(session, bound, arguments.seconds), ceilings_of(session)
        spec = engine_of(session).device.spec
    if arguments.json:
        sizes = {"sizes": dict(bound.entry.sizes), "bounds": dict(bound.entry.bounds)}
        text.print_json(device=spec.name, backend=spec.backend, **sizes, **_as_json(profile, ceilings))
        return
    plan, kind = profile.plan, "Training" if model.training else "Inference"
    counts = f"{len(plan.dispatches)} dispatches of {len(plan.kernels)} kernels"
    print(f"{kind} step on {spec.backend} ({spec.name}): {counts}")
    for name, most in bound.entry.bounds:
        note = f"{name}={model.sizes[name]} runs in the plan for its bound of {most}"
        print(printable(f"{note}, at which shapes, bytes and flops are counted (--bounds {name}=exact)"))
    print()
    _print_kernels(profile, ceilings, arguments.dispatches, arguments.top)
    print(
        f"\nCeilings: {ceilings.bytes_per_us / 1e3:,.1f} GB/s and {ceilings.flops_per_us / 1e3:,.1f} GFLOP/s"
    )
    if ceilings.tensor_flops_per_us:
        half, tf32 = (ceilings.flops_for(narrow) / 1e3 for narrow in ("half", "tf32"))
        print(f"  and on tensor cores {half:,.1f} GFLOP/s for products of halves, {tf32:,.1f} in tf32")
    print(f"  ({ceilings.source})\n")
    _print_summary(profile)
    print("\nOne step, with a lane for each dispatch that ran beside others; numbers are dispatches")
    print(textwrap.indent(timeline(profile.typical), "  "))


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "-"


def _print_kernels(profile: StepProfile, ceilings: Ceilings, by_dispatch: bool, top: int) -> None:
    dispatches, groups = profile.plan.dispatches, dict[int, list[int]]()
    for number, dispatch in enumerate(dispatches):
        groups.setdefault(number if by_dispatch else dispatch.kernel, []).append(number)
    ranked = sorted(groups.values(), key=lambda numbers: -profile.dispatch_us[numbers].sum())
    rows = []
    for numbers in ranked[: top or None]:
        first, total = dispatches[numbers[0]], float(profile.dispatch_us[numbers].sum())
        each = total / len(numbers)
        origins = dict.fromkeys(origin for number in numbers for origin in dispatches[number].origins)
        rows.append(
            [
                *map(str, (numbers[0], len(numbers))),
                f"{total:,.1f}",
                _percent(total, profile.kernels_us),
                text.size(first.nbytes),
                _percent(first.nbytes / ceilings.bytes_per_us, each),
                text.count(first.flops),
                _percent(first.flops / ceilings.flops_for(first.narrow), each),
                *text.dispatch_cells(first, list(origins)),
            ]
        )
    text.print_table(["#", "calls", "us", "share", "bytes", "ceiling", "flops", "ceiling", "kernel"], rows)
    rest = [number for numbers in ranked[len(rows) :] for number in numbers]
    if rest:
        total = profile.dispatch_us[rest].sum()
        share = _percent(total, profile.kernels_us)
        print(f"and {len(ranked) - len(rows)} more rows: {total:,.1f} us, {share} (--top 0 shows all)")


def _print_summary(profile: StepProfile) -> None:
    rows = [
        (
            "  sum of kernels",
            profile.kernels_us,
            f"means of {profile.steps:,} steps, submitted {profile.together} at a time",
        ),
        ("- overlap", profile.overlap_us, "kernels running side by side"),
        ("+ idle", profile.idle_us, "no kernel running"),
        (
            "= device span",
            profile.span_us,
            f"{_percent(profile.span_us, profile.measured_us)} of the measured step",
        ),
        ("  measured step", profile.measured_us, "on the host's clock, without stamps"),
    ]
    width = max(len(f"{value:,.1f}") for _, value, _ in rows)
    for name, value, note in rows:
        print(f"{name:<18}{value:>{width},.1f} us   {note}")


def timeline(stamps: np.ndarray, columns: int = _TIMELINE_COLUMNS) -> str:
    """Each dispatch is a bar that starts with `[`, and holds its number where that fits."""
    span, lane_of = float(stamps.max()), lanes(stamps)
    rows = [[" "] * columns for _ in range(max(lane_of) + 1)]
    scale = columns / (span or 1)
    # The longest are drawn last, over any that share a column with them.
    for number in np.argsort(stamps[:, 1] - stamps[:, 0], kind="stable").tolist():
        start = min(math.floor(stamps[number, 0] * scale + 0.5), columns - 1)
        width = max(math.floor(stamps[number, 1] * scale + 0.5) - start, 1)
        label = f"[{number}"
        rows[lane_of[number]][start : start + width] = (label if len(label) <= width else "[").ljust(
            width, "="
        )
    axis = "0" + f"{span:,.1f} us".rjust(columns - 1)
    return "\n".join([*("".join(row).rstrip() for row in rows), axis])


def _as_json(profile: StepProfile, ceilings: Ceilings) -> dict[str, Any]:
    names = "measured_us", "span_us", "kernels_us", "overlap_us", "idle_us", "steps", "together"
    timed = zip(profile.plan.dispatches, profile.dispatch_us.tolist(), profile.typical.tolist(), strict=True)
    return {
        "step": {name: getattr(profile, name) for name in names},
        "ceilings": ceilings._asdict(),
        "dispatches": [
            {
                **text.dispatch_fields(dispatch),
                "narrow": dispatch.narrow,
                "us": us,
                "start_us": start,
                "end_us": end,
            }
            for dispatch, us, (start, end) in timed
        ],
    }
