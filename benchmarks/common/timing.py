"""How every figure is measured."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# Runs that many steps, and returns when the device has finished them.
Runner = Callable[[int], None]

ROUNDS = 7
# Both compilers keep code in these folders, which would make any run but a machine's first a warm one.
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def repeated(step: Callable[[], Any], wait: Callable[[], Any]) -> Runner:
    def run(steps: int) -> None:
        for _ in range(steps):
            step()
        wait()

    return run


def _one_round(run: Runner, steps: int) -> float:
    start = time.perf_counter()
    run(steps)
    return (time.perf_counter() - start) / steps * 1e6


def _settle() -> None:
    """Waits up to half a second for the last contestant's worker threads to stop spinning."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def microseconds(run: Runner, steps: int) -> float:
    """The median time of a step over several rounds, after a round to warm up."""
    _settle()
    return statistics.median([_one_round(run, steps) for _ in range(ROUNDS + 1)][1:])


def in_turns(contestants: Mapping[str, tuple[Runner, int]]) -> dict[str, float]:
    """`microseconds` for each, with their rounds taken in turn, since a shared processor's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(ROUNDS + 1):
        for name, (run, steps) in contestants.items():
            _settle()
            times[name].append(_one_round(run, steps))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def steps_in_a_round(run: Runner, seconds: float = 0.5) -> int:
    """The first round of some length may have to record its steps, so each is tried twice."""
    steps = 1
    while (each_us := min(_one_round(run, steps) for _ in range(2))) * steps < seconds * 100_000:
        steps *= 4
    return max(round(seconds * 1e6 / each_us), 1)


def dispatch_microseconds(recordings: Sequence[Callable[[], Callable[[], np.ndarray]]]) -> np.ndarray:
    """The median of each of a device's timed recordings, by its own clock, over rounds of them all."""
    rounds = [[np.ptp(read()) for read in [run() for run in recordings]] for _ in range(ROUNDS + 1)]
    return np.median(rounds[1:], axis=0) / 1e3


def mebibytes_released(close: Callable[[], Any], free_bytes: Callable[[], int]) -> int:
    """What the driver says that closing gave back. Nothing else may be using the card."""
    gc.collect()
    before = free_bytes()
    close()
    gc.collect()
    return free_bytes() - before >> 20
