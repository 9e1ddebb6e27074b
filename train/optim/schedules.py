"""Learning-rate schedules. Each is a function of the update's number, from 0, to a factor on the rate.

Any such function serves. Those made here also take an array of steps, so that thousands cost one call.
`warmup=n` spends the first n of a schedule's steps rising evenly to its first value, reached at n - 1.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir.support.checks import real_number, whole_number
from ...ir.support.errors import InputError

__all__ = [
    "Schedule",
    "chain",
    "constant",
    "cosine",
    "exponential",
    "linear",
    "noam",
    "one_cycle",
    "polynomial",
    "product",
    "step",
    "warmup",
]

Schedule = Callable[[int], float]

_Curve = Callable[[np.ndarray], Any]
_LARGEST = float(np.finfo("float32").max)


class _Made:
    """`_pure` is false if a user's function is a part of it, which must not be asked about future steps.

    `remake` is the call that makes it, which is what gets pickled.
    """

    def __init__(
        self, text: str, curve: _Curve, remake: Callable[[], Schedule], parts: Sequence[Schedule] = ()
    ) -> None:
        self._text, self._curve, self._remake = text, curve, remake
        self._pure = all(map(is_pure, parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake, ()

    def __call__(self, step: Any) -> Any:
        steps = np.asarray(step)
        if steps.dtype.kind not in "iu" or (steps < 0).any():
            raise InputError(f"a schedule takes a step, an integer from 0, but got {step!r}")
        with np.errstate(over="ignore"):
            values = np.asarray(self._curve(steps.astype("int64").reshape(-1)), "float64")
        return values.reshape(steps.shape) if steps.ndim else float(values[0])

    def __repr__(self) -> str:
        return self._text


def _count(value: Any, what: str, least: int = 0) -> int:
    """Curves compute in int64."""
    if whole_number(value, what, least) >= 2**63:
        raise InputError(f"{what} must fit in int64, but got {value}")
    return int(value)


def is_pure(schedule: Schedule) -> bool:
    return isinstance(schedule, _Made) and schedule._pure


def describe_schedule(schedule: Schedule | None) -> str:
    return repr(schedule) if schedule is None or is_pure(schedule) else "a function"


def check_schedule(schedule: Any) -> Schedule:
    if not callable(schedule) or any(schedule is globals()[name] for name in __all__):
        raise InputError(
            f"a schedule is a function of the step, such as gk.schedules.cosine(1000), but got {schedule!r}"
        )
    return schedule


def factors(schedule: Schedule, steps: np.ndarray) -> np.ndarray:
    """The factors of a vector of steps. A user's function is called once for each distinct one, in order."""
    if isinstance(schedule, _Made):
        return schedule(steps)
    distinct, positions = np.unique(steps, return_inverse=True)
    values = [_checked(schedule(step), step) for step in distinct.tolist()]
    return np.array(values, "float64")[positions]


def _checked(factor: Any, step: int) -> float:
    plain = factor.item() if getattr(factor, "shape", None) == () else factor
    return real_number(plain, f"the schedule's factor at step {step}")


def fit_device(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """As float32, or an error for the first factor that is too large."""
    if (values > _LARGEST).any():
        first = int(np.argmax(values > _LARGEST))
        raise InputError(f"the schedule's factor at step {steps[first]} is {values[first]}, beyond float32")
    return values.astype("float32")


def _made(name: str, curve: _Curve, warm: int, **arguments: Any) -> Schedule:
    arguments |= {"warmup": warm} if warm else {}
    text = f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    return _Made(text, _warmed(curve, warm), functools.partial(globals()[name], **arguments))


def _warmed(curve: _Curve, steps: int) -> _Curve:
    return lambda t: np.minimum((t + 1) / max(steps, 1), 1) * curve(np.maximum(t - steps, 0))


def _decay(name: str, shape: _Curve, steps: int, warm: int, end: float, **arguments: Any) -> Schedule:
    """From 1 to `end` at step `steps`, along `shape`, which falls from (0, 1) to (1, 0)."""
    steps, warm, end = _count(steps, "steps", 1), _count(warm, "warmup"), real_number(end, "end")
    if warm >= steps:
        raise InputError(f"warmup={warm} leaves none of the {steps} steps of {name}, which include it")

    def curve(t: np.ndarray) -> Any:
        return end + (1 - end) * shape(np.minimum(t / (steps - warm), 1))

    return _made(name, curve, warm, steps=steps, **arguments, end=end)


def _half_wave(progress: np.ndarray) -> np.ndarray:
    return (1 + np.cos(math.pi * progress)) / 2


def constant(factor: float = 1.0, warmup: int = 0) -> Schedule:
    factor = real_number(factor, "factor")
    return _made("constant", lambda t: np.full(t.shape, factor), _count(warmup, "warmup"), factor=factor)


def linear(steps: int, warmup: int = 0, end: float = 0.0) -> Schedule:
    """From 1 to `end` at step `steps`, where it stays."""
    return _decay("linear", lambda progress: 1 - progress, steps, warmup, end)


def cosine(steps: int, warmup: int = 0, end: float = 0.0) -> Schedule:
    """Half a cosine wave from 1 to `end` at step `steps`, where it stays."""
    return _decay("cosine", _half_wave, steps, warmup, end)


def polynomial(steps: int, power: float = 1.0, warmup: int = 0, end: float = 0.0) -> Schedule:
    """`(1 - step / steps) ** power`, from 1 to `end`, where it stays."""
    power = real_number(power, "power")
    return _decay("polynomial", lambda progress: (1 - progress) ** power, steps, warmup, end, power=power)


def step(step_size: int, gamma: float = 0.1, warmup: int = 0) -> Schedule:
    """Multiplied by `gamma` every `step_size` steps."""
    size, gamma = _count(step_size, "step_size", 1), real_number(gamma, "gamma")
    warmup = _count(warmup, "warmup")
    return _made("step", lambda t: gamma ** (t // size), warmup, step_size=size, gamma=gamma)


def exponential(gamma: float, warmup: int = 0) -> Schedule:
    """Multiplied by `gamma` every step."""
    gamma = real_number(gamma, "gamma")
    return _made("exponential", lambda t: gamma**t, _count(warmup, "warmup"), gamma=gamma)


def one_cycle(
    steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    """Up from 1 / div_factor to 1, then down to 1 / (div_factor * final_div_factor) at the last step."""
    steps, share = _count(steps, "steps", 2), real_number(pct_start, "pct_start", below=1)
    divisors = {"div_factor": div_factor, "final_div_factor": final_div_factor}
    for name, divisor in divisors.items():
        if not real_number(divisor, name):
            raise InputError(f"{name} must be above 0")
    first, last, peak = 1 / div_factor, 1 / (div_factor * final_div_factor), share * steps - 1

    def curve(t: np.ndarray) -> Any:
        rising = 1 + (first - 1) * _half_wave(t / peak if peak > 0 else t)
        falling = last + (1 - last) * _half_wave(np.minimum((t - peak) / (steps - 1 - peak), 1))
        return np.where(t < peak, rising, falling)

    return _made("one_cycle", curve, 0, steps=steps, pct_start=share, **divisors)


def noam(warmup: int, model_size: int | None = None) -> Schedule:
    """A linear rise, then the inverse square root. The peak is 1, or `(model_size * warmup) ** -0.5`."""
    warm = _count(warmup, "warmup", 1)
    peak = 1.0 if model_size is None else (_count(model_size, "model_size", 1) * warm) ** -0.5
    text = f"noam(warmup={warm}, model_size={model_size})"
    remake = functools.partial(noam, warm, model_size)
    return _Made(text, lambda t: peak * np.minimum((t + 1) / warm, np.sqrt(warm / (t + 1))), remake)


def warmup(steps: int, schedule: Schedule | None = None) -> Schedule:
    """An even rise over `steps`, after which `schedule` starts from its own step 0."""
    steps = _count(steps, "steps")
    then = constant() if schedule is None else check_schedule(schedule)
    remake = functools.partial(warmup, steps, then)
    return _Made(f"warmup({steps}, {then!r})", _warmed(lambda t: factors(then, t), steps), remake, [then])


def chain(schedules: Sequence[Schedule], milestones: Sequence[int]) -> Schedule:
    """One after another: each later schedule takes over at its milestone, from its own step 0."""
    if not np.iterable(schedules) or not np.iterable(milestones):
        raise InputError("chain takes a list of schedules, and a list of the steps at which they change")
    parts = [check_schedule(each) for each in schedules]
    starts = [0, *(_count(each, "a milestone", 1) for each in milestones)]
    if len(starts) != len(parts) or starts != sorted(set(starts)):
        raise InputError(
            f"chain needs rising milestones, one between each two of its {len(parts)} schedules, "
            f"but got {starts[1:]}"
        )

    def curve(t: np.ndarray) -> Any:
        values, owners = np.empty(t.shape), np.searchsorted(starts, t, "right") - 1
        for n in np.unique(owners):
            values[owners == n] = factors(parts[n], t[owners == n] - starts[n])
        return values

    return _Made(f"chain({parts!r}, {starts[1:]})", curve, functools.partial(chain, parts, starts[1:]), parts)


def product(first: Schedule, *others: Schedule) -> Schedule:
    """All at once: the product of their factors."""
    parts = [check_schedule(each) for each in (first, *others)]
    text = f"product({', '.join(map(repr, parts))})"
    remake = functools.partial(product, *parts)
    return _Made(text, lambda t: math.prod(factors(each, t) for each in parts), remake, parts)
