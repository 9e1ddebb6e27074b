"""The part of `decoding` that times a model of Llama-3.2-1B's shape, in NF4 beside bf16."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text
from gradkiln.train.session import engine_of

from benchmarks.common import heaviest
from benchmarks.common.random_llama import random_llama
from benchmarks.common.side_by_side import Fields
from benchmarks.common.timing import Runner, in_turns
from benchmarks.common.workloads import LLAMA_1B, decoder

_TINY = decoder(512, layers=1, width=128, inner=256, heads=2, shared=1)
SMALL_CAPACITY, LARGE_CAPACITY = 512, 32768
PROMPT = [5, 100, 400]
# The two storages hold the same weights but for rounding, so their logits differ by less than this share.
_MOST_ERROR = 0.15


def _session(config: dict[str, Any], weights: str, device: str) -> gk.Session:
    graph = random_llama(config, weights, ["batch", "seq"])
    return gk.build_inference_session(graph, device=device, precision="bf16")


def _writing(generator: gk.Generator, prompt: list[int]) -> Runner:
    def run(count: int) -> None:
        generator.generate(prompt, count)

    return run


def measure(device: str, tiny: bool, profile: bool) -> Iterator[Fields]:
    config, tokens, late = (_TINY, 8, 600) if tiny else (LLAMA_1B, 128, 3900)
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
        raise RuntimeError(f"the logits disagree, so the times would mean nothing: {row}")
    after = _writing(generators["large_capacity"], [n % config["vocab_size"] for n in range(late)])
    after(1 + tokens)
    yield {"build_s": time.perf_counter() - start}
    row |= in_turns({f"{name}_us": (_writing(each, [0]), tokens) for name, each in generators.items()})
    row["nf4_speedup"] = row["bf16_us"] / row["nf4_us"]
    # The time after a long prompt is what more tokens add.
    spans = in_turns({"one": (after, 1), "more": (after, 1 + tokens)})
    row[f"after_{late}_tokens_us"] = (spans["more"] * (1 + tokens) - spans["one"]) / tokens
    row["prompt_tokens_per_s"] = late / spans["one"] * 1e6
    for name, generator in generators.items() if profile else ():
        print(f"{name}:", *heaviest.of_last_token(generator), sep="\n", flush=True)
    yield row
