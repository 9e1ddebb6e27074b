"""Sizes that change from call to call."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gradkiln as gk

from .measuring import Result, stays_flat

BOUNDS = {"batch": 4, "seq": [8, 24, 70]}
TABLE = np.sin(np.arange(11.0 * 6)).reshape(11, 6)


def _session(device: str, bounds: Any, rate: float = 1e-3) -> gk.Session:
    g = gk.Graph()
    words = g.embedding(g.input("ids", ["batch", "seq"], "int32"), g.parameter("table", TABLE.shape, TABLE))
    pooled = g.sum(g.softmax(words, 1) * words, 1)
    g.set_outputs({"loss": g.mean(pooled * pooled), "pooled": pooled})
    return gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(rate), bounds=bounds, tuning=False)


def _ids(random: np.random.Generator) -> np.ndarray:
    return random.integers(len(TABLE), size=(random.integers(1, 5), random.integers(1, 71)), dtype="int32")


def _is_right(pooled: np.ndarray, ids: np.ndarray, table: np.ndarray = TABLE) -> bool:
    words = table.astype("float64")[ids]
    wanted = (np.exp(words) * words).sum(1) / np.exp(words).sum(1)
    return pooled.shape == wanted.shape and np.allclose(pooled, wanted, rtol=0, atol=1e-5)


def ragged_steps(device: str, folder: Path) -> Result:
    session, random = _session(device, BOUNDS), np.random.default_rng(0)

    def five_hundred(_: int) -> None:
        for _ in range(500):
            session.step({"ids": _ids(random)})
        ids, table = _ids(random), session.read_param("table")
        session.step({"ids": ids})
        assert _is_right(session.read_output("pooled"), ids, table)

    return stays_flat("30,000 steps at 280 shapes", 60, five_hundred)


def many_plans(device: str, folder: Path) -> Result:
    """There are more than a Session keeps on the device, so each step replaces one."""
    os.environ["GRADKILN_CACHE"] = str(folder)
    session = _session(device, "exact", rate=0.0)

    def each_length(_: int) -> None:
        for length in range(2, 38):
            session.step({"ids": (ids := np.arange(length)[None] % len(TABLE))})
            assert _is_right(session.read_output("pooled"), ids)

    return stays_flat("40 turns through 36 exact plans", 40, each_length)


def ragged_threads(device: str, folder: Path) -> Result:
    """Each call must get its own sizes, whatever the others have left in the shared memory."""
    session = _session(device, BOUNDS)
    gk.export(session, folder / "model.gkm", ["pooled"], bounds=BOUNDS)
    module = gk.load(folder / "model.gkm", device)

    def right_calls(seed: int) -> int:
        random = np.random.default_rng(seed)
        run = module.run if seed % 2 else lambda inputs: session.run(inputs, ["pooled"])
        return sum(_is_right(run({"ids": ids})[0], ids) for ids in (_ids(random) for _ in range(500)))

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(8) as pool:
        right = sum(pool.map(right_calls, range(8)))
    return right == 4000, f"8 threads run a Session and its module at any size: {right:,} of 4,000 are right"


CHECKS = ragged_steps, many_plans, ragged_threads
