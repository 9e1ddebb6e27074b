"""A Llama of any size whose random weights cost next to nothing to make."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln.frontend.pretrained.config import Config
from gradkiln.frontend.pretrained.decoder import Names
from gradkiln.frontend.pretrained.llama import Llama
from gradkiln.frontend.pretrained.storing import store_weights
from gradkiln.ir.dtypes import DTYPES
from gradkiln.ir.state.packed import Streamed
from gradkiln.ir.state.storage import BLOCK, NF4_LEVELS

# A prime, so that no two neighbouring rows of a matrix are alike.
_POOL_BLOCKS = 16381


@functools.cache
def _pool() -> np.ndarray:
    """Blocks that NF4 holds exactly."""
    blocks = np.random.default_rng(0).choice(NF4_LEVELS, (_POOL_BLOCKS, BLOCK))
    blocks[:, :2] = 1, -1
    return DTYPES["bfloat16"].encode(blocks * np.float32(2**-5)).reshape(-1)


class _Repeating(Streamed):
    """Drawing a billion numbers would take longer than all the rest."""

    dtype = "bfloat16"

    def __init__(self, name: str) -> None:
        self._first = zlib.crc32(name.encode()) * BLOCK

    def part(self, start: int, stop: int) -> np.ndarray:
        return np.resize(np.roll(_pool(), -(self._first + start)), stop - start)


def random_llama(config: Mapping[str, Any], weights: str, shape: list[int | str]) -> gk.Graph:
    """As `load_pretrained` gives it for that config.json, with ids of that shape."""
    g, decoder = gk.Graph(), Llama(Config({"model_type": "llama", **config}, "the benchmark"), False)
    names = Names(decoder.prefix, decoder.prefix + decoder.table)
    g.set_outputs({"logits": decoder.logits(g, g.input("input_ids", shape, "int32"), names)})
    g._initial |= {name: _Repeating(name) if len(x.shape) == 2 else 1.0 for name, x in g.parameters.items()}
    store_weights(g, weights)
    return g
