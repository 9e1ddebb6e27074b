"""The part of `decoding` that times a model of Llama-3.2-1B's shape, in NF4 beside bf16."""

import functools
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text
from gradkiln.deploy.generate.generator import parts_of
from gradkiln.frontend.pretrained.config import Config
from gradkiln.frontend.pretrained.decoder import Names
from gradkiln.frontend.pretrained.llama import Llama
from gradkiln.frontend.pretrained.storing import store_weights
from gradkiln.ir.dtypes import DTYPES
from gradkiln.ir.state.packed import Streamed
from gradkiln.ir.state.storage import BLOCK, NF4_LEVELS
from gradkiln.train.session import engine_of

from benchmarks.common.timing import Runner, in_turns

CONFIG: dict[str, Any] = {
    **{"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 16, "tie_word_embeddings": True},
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8},
}
TINY: dict[str, Any] = {
    "vocab_size": 512,
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_CAPACITY, LARGE_CAPACITY = 512, 32768
PROMPT = [5, 100, 400]
# The two storages hold the same weights but for rounding, so their logits differ by less than this share.
_MOST_ERROR = 0.15
_POOL_BLOCKS, _KERNELS_SHOWN = 16381, 12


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


def _session(config: dict[str, Any], weights: str, device: str) -> gk.Session:
    g, decoder = gk.Graph(), Llama(Config(config, "the benchmark"), False)
    ids, names = (
        g.input("input_ids", ["batch", "seq"], "int32"),
        Names(decoder.prefix, decoder.prefix + decoder.table),
    )
    g.set_outputs({"logits": decoder.logits(g, ids, names)})
    g._initial |= {name: _Repeating(name) if len(x.shape) == 2 else 1.0 for name, x in g.parameters.items()}
    store_weights(g, weights)
    return gk.build_inference_session(g, device=device, precision="bf16")


def _writing(generator: gk.Generator, prompt: list[int]) -> Runner:
    def run(count: int) -> None:
        generator.generate(prompt, count)

    return run


def heaviest_kernels(generator: gk.Generator) -> Iterator[str]:
    """Of its last step. Kernels overlap on CUDA, so each is counted from the end of the one before."""
    calls = last_text(generator).last_calls()
    device = engine_of(parts_of(generator).session).device
    timed, groups = device.record_timed(calls), defaultdict(list)
    ends = np.median([np.diff(x[:, 1], prepend=x[0, 0]) for x in (timed()() for _ in range(9))], axis=0) / 1e3
    for call, us in zip(calls, ends, strict=True):
        assert call.dispatch
        groups[call.dispatch.label].append((us, call.dispatch.nbytes))
    for label, found in sorted(groups.items(), key=lambda each: -sum(us for us, _ in each[1]))[
        :_KERNELS_SHOWN
    ]:
        us, nbytes = np.sum(found, axis=0)
        yield f"{us:9.1f} us {len(found):3}x {nbytes / max(us, 1e-3) / 1e3:7.0f} GB/s  {label[:120]}"


def measure(device: str, tiny: bool, profile: bool) -> dict[str, Any]:
    config, tokens, late = (CONFIG | TINY, 8, 600) if tiny else (CONFIG, 128, 3900)
    start, row = time.perf_counter(), dict[str, Any]()
    sessions = {weights: _session(config, weights, device) for weights in ("bf16", "nf4")}
    row |= {"device": engine_of(sessions["bf16"]).device.spec.name, "weights_s": time.perf_counter() - start}
    generators = {name: gk.Generator(each, capacity=SMALL_CAPACITY) for name, each in sessions.items()}
    generators["large_capacity"] = gk.Generator(sessions["bf16"], capacity=LARGE_CAPACITY)
    scores = []
    for generator in generators.values():
        generator.generate(PROMPT, 1)
        scores.append(last_text(generator).scores())
    row["nf4_error"] = float(np.linalg.norm(scores[1] - scores[0]) / np.linalg.norm(scores[0]))
    if not (row["nf4_error"] <= _MOST_ERROR and (scores[0] == scores[2]).all()):
        raise SystemExit(f"the logits disagree, so the times would mean nothing: {row}")
    row |= in_turns({f"{name}_us": (_writing(each, [0]), tokens) for name, each in generators.items()})
    row["nf4_speedup"] = row["bf16_us"] / row["nf4_us"]
    # The time after a long prompt is what more tokens add.
    after = _writing(generators["large_capacity"], [n % config["vocab_size"] for n in range(late)])
    spans = in_turns({"one": (after, 1), "more": (after, 1 + tokens)})
    row[f"after_{late}_tokens_us"] = (spans["more"] * (1 + tokens) - spans["one"]) / tokens
    row["prompt_tokens_per_s"] = late / spans["one"] * 1e6
    for name, generator in generators.items() if profile else ():
        print(f"{name}:", *heaviest_kernels(generator), sep="\n")
    return row | {"total_s": time.perf_counter() - start}
