"""What `--profile` lists: the kernels that take most of a step."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text
from gradkiln.deploy.generate.generator import parts_of
from gradkiln.ir.plan import Dispatch, counted
from gradkiln.tools.profile.step_profile import profile_step
from gradkiln.train.session import engine_of

_SHOWN = 25
_ROUNDS = 9


def of_step(session: gk.Session) -> list[str]:
    (bound,) = engine_of(session).bound.values()
    return _lines(bound.plan.dispatches, profile_step(session, bound, 0.1).dispatch_us)


def of_last_token(generator: gk.Generator) -> list[str]:
    """Kernels overlap on CUDA, so each is counted from the end of the one before."""
    calls = last_text(generator).last_calls()
    timed = engine_of(parts_of(generator).session).device.record_timed(calls)
    spans = (timed()() for _ in range(_ROUNDS))
    ends = np.median([np.diff(x[:, 1], prepend=x[0, 0]) for x in spans], axis=0)
    return _lines([call.dispatch for call in calls if call.dispatch], ends / 1e3)


def _lines(dispatches: Iterable[Dispatch], microseconds: np.ndarray) -> list[str]:
    groups = defaultdict(list)
    for each, us in zip(dispatches, microseconds, strict=True):
        label = f"{each.label}: {counted(list(itertools.chain(*each.operators)))}"
        groups[label].append((us, 1, each.nbytes, each.flops))
    totals = sorted(
        ((np.sum(calls, axis=0).tolist(), label) for label, calls in groups.items()), reverse=True
    )
    return [
        f"  {us:10,.1f} us {count:3.0f}x {nbytes / us / 1e3:5,.0f} GB/s"
        f" {flops / us / 1e6:5.1f} TFLOP/s  {label:.100}"
        for (us, count, nbytes, flops), label in totals[:_SHOWN]
        if us
    ]
