"""gk.compile. PyTorch is imported only by these checks' own processes."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gradkiln as gk

from .measuring import Result, stays_flat


class Loop:
    """A script with a scheduler. Its weights and batches come from NumPy, which threads need not share."""

    def __init__(self, device: str, width: int = 9) -> None:
        import torch

        nn, random = torch.nn, np.random.default_rng(0)
        self.model = nn.Sequential(nn.Linear(5, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 1))
        for weight in self.model.parameters():
            weight.data = torch.tensor(random.normal(size=weight.shape), dtype=torch.float32)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)
        self._rows = torch.tensor(random.normal(size=(4, 16, 5)), dtype=torch.float32)
        self.step = gk.compile(self.model, self.optimizer, _loss, clip=1.0, device=device, tuning=False)

    def batch(self, length: int = 16) -> Any:
        return self._rows[:, :length].clone()

    def losses(self, count: int) -> list[float]:
        return [self.step(self.batch()).item() for _ in range(count)]

    def state(self) -> tuple[int, bytes]:
        """The updates that the optimizer has counted, and every weight and moment."""
        self.step.sync()
        held = [x for each in self.optimizer.state.values() for x in each.values()]
        arrays = [x.detach().numpy() for x in (*self.model.parameters(), *held)]
        return int(held[0]), b"".join(map(np.ndarray.tobytes, arrays))


def _loss(model: Any, x: Any) -> Any:
    return (model(x) - x[..., :1]).square().mean()


def compiled_calls(device: str, folder: Path) -> Result:
    loop = Loop(device)

    def five_hundred(_: int) -> None:
        for number in range(500):
            loop.step(loop.batch(9 + number % 8))
            loop.scheduler.step()
        assert loop.step.evaluate(loop.batch()).isfinite() and loop.state()

    return stays_flat("20,000 calls of a compiled step, at 8 lengths", 40, five_hundred)


def compiled_models(device: str, folder: Path) -> Result:
    """A step has no `close`, so the collector must be enough."""
    os.environ["GRADKILN_CACHE"] = str(folder)

    def train(_: int) -> None:
        assert np.isfinite(Loop(device).losses(5)).all()
        gc.collect()

    return stays_flat("40 models are compiled, trained and dropped", 40, train)


def compiled_threads(device: str, folder: Path) -> Result:
    widths = [9, 10] * 2
    loops = [Loop(device, width) for width in widths]
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(loops)) as pool:
        together = list(pool.map(lambda loop: loop.losses(300), loops))
    alone = {width: Loop(device, width).losses(300) for width in set(widths)}
    same = sum(found == alone[width] for width, found in zip(widths, together, strict=True))
    return same == len(widths), f"4 threads trace and train at once: {same} match a lone run bit for bit"


def compiled_interrupts(device: str, folder: Path) -> Result:
    """A call that is stopped has made its whole update or none, and the optimizer counts the same."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["GRADKILN_CACHE"] = str(folder)
    loop, twin, random, same = Loop(device), Loop(device), np.random.default_rng(0), 0
    twin.losses(1)
    loop.losses(1)
    for seconds in random.uniform(0.001, 0.02, 200):
        timer, start = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)), time.perf_counter()
        try:
            timer.start()
            while time.perf_counter() < start + 5:
                loop.step(loop.batch())
            return False, "the loop ignored Ctrl-C"
        except KeyboardInterrupt:
            timer.join()
        count, state = loop.state()
        twin.losses(count - twin.state()[0])
        same += twin.state() == (count, state)
    return same == 200, f"after {same} of 200 Ctrl-Cs in {count:,} calls, all is as in an unbroken run"


CHECKS = compiled_calls, compiled_models, compiled_threads, compiled_interrupts
