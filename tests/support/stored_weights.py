"""A model with a weight in each storage, and the files of it that are kept in the repository."""

import numpy as np

import gradkiln as gk
from gradkiln.ir.state.storage import NF4_LEVELS

from .paths import STORED

# Never write them again. They hold `four_storages` with GAIN; the second is without the frozen weights.
KEPT_CHECKPOINTS = [STORED / "version-2" / f"{name}.safetensors" for name in ("stored", "unfrozen")]
KEPT_STORED = STORED / "version-3" / "module-stored.gkm"
KEPT_SPIRV = KEPT_STORED.with_name("module-spirv.gkm")

GAIN = np.array([0.5, -2.0, 3.0])
_PLACES = np.arange(3 * 70).reshape(3, 70)
# Each storage holds its weight exactly: every block starts with the largest level.
WEIGHTS = {
    "bf16": (_PLACES - 100) / 64,
    "fp16": (_PLACES * 9 - 1000) / 512,
    "int8": np.where(_PLACES % 70 % 64, _PLACES - 100, 127) / 64,
    "nf4": 2.0 * NF4_LEVELS[np.where(_PLACES % 70 % 64, _PLACES * 7 % 16, 15)],
}


def four_storages(weights=WEIGHTS):
    g = gk.Graph()
    x = g.input("x", [2, 70])
    y = sum(g.matmul_bt(x, g.parameter(name, w.shape, w)) for name, w in weights.items())
    y = y * g.parameter("gain", [3], 1.0)
    g.set_outputs({"loss": g.mean(y * y), "y": y})
    for name in weights:
        g.freeze(name, name)
    return g
