"""Sessions of fixed sizes: long runs, threads, processes, interrupts, and ten times the work."""

import dataclasses
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gradkiln as gk
from gradkiln.backends.devices import open_device

from .measuring import Result, in_new_process, stays_flat, usage
from benchmarks.common.workloads import Mlp

SMALL = Mlp((17, 33, 5), batch=8, classifies=True, large_rate=0.1)
OPTIMIZER = gk.Optimizer.adam(1e-3)
# Ten times the data or the layers may cost this many times as much.
MOST_RATIO = 13
DEPTHS = (12, 120)


def build(device: str, cache: Path | None = None, width: int = 33) -> gk.Session:
    g = dataclasses.replace(SMALL, sizes=(17, width, 5)).graph()
    if cache:
        return gk.build_session_cached(g, cache, device=device, optimizer=OPTIMIZER, tuning=False)
    return gk.build_session(g, device=device, optimizer=OPTIMIZER, tuning=False)


def losses(device: str, cache: Path | None = None, width: int = 33, steps: int = 20) -> list[float]:
    batch, found = dict(zip(("x", "labels"), SMALL.data(1), strict=True)), []
    with build(device, cache, width) as session:
        for _ in range(steps):
            session.step(batch)
            found.append(session.read_loss())
    return found


def steps(device: str, folder: Path) -> Result:
    session, (x, labels) = build(device), SMALL.data(1)

    def thousand(_: int) -> None:
        for _ in range(1000):
            session.step({"x": x, "labels": labels})
        assert np.isfinite(session.read_loss())

    return stays_flat("100,000 steps, each given its inputs", 100, thousand)


def epochs(device: str, folder: Path) -> Result:
    trainer = gk.Trainer(build(device), gk.TrainConfig(log_interval=0))
    loader = gk.DataLoader(*SMALL.data(1000), batch_size=SMALL.batch)
    return stays_flat("100,000 steps of a Trainer", 100, lambda epoch: trainer.train_epoch(loader, epoch))


def sessions(device: str, folder: Path) -> Result:
    return stays_flat("200 Sessions from a plan cache", 200, lambda _: losses(device, folder / "plans"))


def builds(device: str, folder: Path) -> Result:
    """The models repeat, because the cost model remembers its last few thousand distinct kernels.

    A build's cyclic garbage waits for a full collection. The first quarter must be long enough to hold one,
    or the heap's growth to that high-water mark is taken for a leak.
    """
    return stays_flat("160 cold builds of 6 models", 160, lambda n: losses(device, width=20 + n % 6))


def threads(device: str, folder: Path) -> Result:
    """The threads go first, so that they also race to load the compiler and open the device."""
    widths = [31, 32, 33, 34] * 2
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(widths)) as pool:
        together = list(pool.map(lambda width: losses(device, folder / f"{width}", width, 300), widths))
    alone = {width: losses(device, None, width, 300) for width in set(widths)}
    same = sum(found == alone[width] for width, found in zip(widths, together, strict=True))
    return same == len(widths), f"8 threads build and train at once: {same} match a lone run bit for bit"


def processes(device: str, folder: Path) -> Result:
    cache = folder / "plans"
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        together = list(pool.map(losses, [device] * 8, [cache] * 8))
    warm, left = build(device, cache).from_cache, len(list(folder.iterdir()))
    same = together.count(losses(device))
    return (same, warm, left) == (8, True, 1), (
        f"8 processes fill one plan cache: {same} match a lone run, {left} file is left, "
        f"and the next build is {'warm' if warm else 'cold'}"
    )


def interrupts(device: str, folder: Path) -> Result:
    """The first few signals land while the compiler is being imported."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def stopped_after(seconds: float) -> float | None:
        """How long the build went on after the signal, or None if it finished first."""
        timer, start = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)), time.perf_counter()
        try:
            timer.start()
            build(device, folder / f"{seconds}")
            timer.cancel()
            timer.join()
        except KeyboardInterrupt:
            return time.perf_counter() - start - seconds
        assert time.perf_counter() - start < seconds + 0.05, "the build ignored Ctrl-C"
        return None

    delays = [stopped_after(seconds) for seconds in (0.1, 0.2, 0.3, 0.4, 0.5)]
    expected, start = losses(device), time.perf_counter()
    build(device)
    delays += map(stopped_after, np.linspace(0.01, 0.95, 30) * (time.perf_counter() - start))
    stopped = [delay for delay in delays if delay is not None]
    same, partial = losses(device) == expected, len(list(folder.glob(".*")))
    return same and not partial and len(stopped) > len(delays) / 2, (
        f"Ctrl-C stops {len(stopped)} builds, each within {max(stopped):.2f} s, leaving {partial} partial "
        f"files; the next build gives {'the same' if same else 'other'} losses"
    )


def memory(device: str, folder: Path) -> Result:
    """The size is one that no device has, so nothing is filled."""
    expected, wanted, message = losses(device), 2**39, "it was granted"
    try:
        open_device(device).allocate(wanted)
    except gk.GradkilnError as error:
        message = str(error)
    same = losses(device) == expected
    # wgpu cannot tell a card's free memory, and refuses this size by its limit on a buffer.
    says_free = " free" in message or open_device(device).spec.backend == "vulkan"
    return same and says_free and f"{wanted:,} bytes" in message, (
        f"{message}; the next Session gives {'the same' if same else 'other'} losses"
    )


def _peak_above(before: int) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def _epoch_cost(device: str, cache: Path, samples: int) -> tuple[float, int]:
    """CPU seconds, and the peak of memory above what the process held before the data."""
    model = Mlp((784, 16, 10), batch=100, classifies=True, large_rate=0.1)
    session = gk.build_session_cached(model.graph(), cache, device=device, tuning=False)
    before = usage().host
    data = np.random.default_rng(0).integers(2, size=(samples, 784), dtype="uint8")
    loader, start = gk.DataLoader(data, data[:, 0], batch_size=model.batch), time.process_time()
    gk.Trainer(session, gk.TrainConfig(log_interval=0)).train(loader, 1)
    return time.process_time() - start, _peak_above(before)


def data(device: str, folder: Path) -> Result:
    """The median of several runs in turn, since one short epoch is at the mercy of the machine's drift."""
    runs = [
        [in_new_process(_epoch_cost, device, folder / "plans", n) for n in (60_000, 600_000)]
        for _ in range(6)
    ]
    # The first pair compiles.
    usual, tenfold = np.median(runs[1:], axis=0)
    return all(np.divide(tenfold, usual) <= MOST_RATIO), (
        f"an epoch of 60,000 and of 600,000 uint8 images: {usual[0]:.2f} and {tenfold[0]:.2f} CPU seconds, "
        f"{usual[1] / 1e6:.0f} and {tenfold[1] / 1e6:.0f} MB"
    )


def _graph_cost(device: str, layers: int) -> tuple[float, float, int, int]:
    """CPU seconds to declare and build, seconds for a step, and the bytes on the host and on the device.

    The layers are wide enough that even the fewer of them overflow a processor's cache.
    """
    losses(device)
    before, start = usage().host, time.process_time()
    g = gk.Graph()
    h = g.input("x", [4, 32, 192])
    for layer in range(layers):
        h = gk.nn.TransformerBlock(g, f"block{layer}", 192, 4, causal=True, dropout=0.1)(h)
    g.set_outputs([g.mean(h * h)])
    session = gk.build_session(g, device=device, optimizer=OPTIMIZER.with_grad_clip(1.0), tuning=False)
    built, times = time.process_time() - start, []
    session.set_input("x", np.random.default_rng(0).normal(size=h.shape))
    # Each timing covers as many layers, so that other load on the machine weighs on both depths alike.
    repeats = DEPTHS[-1] // layers
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(repeats):
            session.step()
        assert np.isfinite(session.read_loss())
        times.append((time.perf_counter() - start) / repeats)
    return built, min(times), _peak_above(before), session.memory_summary().total


def graph(device: str, folder: Path) -> Result:
    usual, tenfold = (in_new_process(_graph_cost, device, layers) for layers in DEPTHS)
    return all(np.divide(tenfold, usual) <= MOST_RATIO), (
        f"{DEPTHS[0]} and {DEPTHS[1]} transformer layers: "
        f"builds of {usual[0]:.1f} and {tenfold[0]:.1f} CPU seconds, "
        f"steps of {usual[1] * 1e3:.1f} and {tenfold[1] * 1e3:.1f} ms, "
        f"host {usual[2] / 1e6:.0f} and {tenfold[2] / 1e6:.0f} MB, "
        f"device {usual[3] / 1e6:.0f} and {tenfold[3] / 1e6:.0f} MB"
    )


CHECKS = steps, epochs, sessions, builds, threads, processes, interrupts, memory, data, graph
