"""Times a step of the built-in transformers beside PyTorch's best, then checks it against PyTorch."""

import argparse
import gc
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import gradkiln as gk
from gradkiln.cli.workloads import WORKLOADS

from benchmarks.common import tuned
from benchmarks.common.agreement import STEPS, TOLERANCE
from benchmarks.common.peers import graphed, home
from benchmarks.common.timing import CACHES, Runner, in_turns, mebibytes_released, repeated, steps_in_a_round
from benchmarks.common.workloads import zipf_ids

NAMES = ("smollm2-short", "chargpt", "smollm2-long")
HEAD_SIZE = 64
# At 0.1 a norm's gains move so little that the last place of one of them is 1e-4 of their change.
LARGE_RATES = {"bf16": 0.1, "fp32": 0.5}

Arrays = dict[str, np.ndarray]
Weights = dict[str, torch.Tensor]


def merged(arrays: Arrays) -> Arrays:
    """With the projections that share an input side by side, as a fast PyTorch model keeps them."""
    result = dict(arrays)
    for first, *rest in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        for name in [name for name in arrays if first in name]:
            result[name] = np.hstack(
                [arrays[name], *(result.pop(name.replace(first, each)) for each in rest)]
            )
    return result


def loss_of(p: Weights, ids: torch.Tensor, labels: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """GPT-2's architecture or Llama's, whichever the weights are named after."""
    llama = "model.norm.weight" in p
    table = p["model.embed_tokens.weight" if llama else "transformer.wte.weight"]
    width = table.shape[1]

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        if llama:
            return functional.rms_norm(x, [width], p[f"{name}.weight"], 1e-5)
        return functional.layer_norm(x, [width], p[f"{name}.weight"], p.get(f"{name}.bias"))

    def rotated(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return (x * turns[0] + torch.cat([-high, low], -1) * turns[1]).to(x.dtype) if llama else x

    x = functional.embedding(ids, table)
    x = x if llama else x + p["transformer.wpe.weight"][: ids.shape[1]]
    for layer in [name.removesuffix(".self_attn.q_proj.weight") for name in p if "q_proj" in name]:
        heads = norm(x, f"{layer}.input_layernorm") @ p[f"{layer}.self_attn.q_proj.weight"]
        heads = heads.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        shared = (heads.shape[1] - width // HEAD_SIZE) // 2
        q, k, v = heads.split([width // HEAD_SIZE, shared, shared], 1)
        mixed = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=llama
        )
        x = x + mixed.transpose(1, 2).flatten(2) @ p[f"{layer}.self_attn.o_proj.weight"]
        h = norm(x, f"{layer}.post_attention_layernorm")
        if llama:
            gate, up = (h @ p[f"{layer}.mlp.gate_proj.weight"]).chunk(2, -1)
            x = x + (functional.silu(gate) * up) @ p[f"{layer}.mlp.down_proj.weight"]
        else:
            x = x + functional.gelu(h @ p[f"{layer}.mlp.0.weight"]) @ p[f"{layer}.mlp.1.weight"]
    logits = functional.linear(norm(x, "model.norm" if llama else "transformer.ln_f"), table)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Peer:
    def __init__(self, weights: Arrays, batch: Arrays, device: str) -> None:
        self.weights = {
            name: torch.tensor(x, device=device, requires_grad=True) for name, x in weights.items()
        }
        self.ids, self.labels = (torch.tensor(batch[name], device=device) for name in ("input_ids", "labels"))
        rates = gk.models.SMOLLM2_135M.rope_theta ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
        angles = np.tile(np.outer(np.arange(self.ids.shape[1]), rates), 2)
        self.turns = torch.tensor(np.stack([np.cos(angles), np.sin(angles)]), device=device).float()

    def loss(self, narrow: bool) -> torch.Tensor:
        with torch.autocast(self.ids.device.type, torch.bfloat16, enabled=narrow, cache_enabled=False):
            return loss_of(self.weights, self.ids, self.labels, self.turns)

    def runner(self, narrow: bool, clip: float | None = None) -> Runner:
        """PyTorch's best."""
        optimizer = torch.optim.AdamW(self.weights.values(), 1e-4, fused=True, capturable=True)
        compiled = torch.compile(self.loss)

        def step() -> None:
            optimizer.zero_grad()
            compiled(narrow).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(self.weights.values(), clip, foreach=True)
            optimizer.step()

        return graphed(step)

    def trained(self, rate: float, narrow: bool) -> tuple[Arrays, Arrays]:
        """The first gradients, and each weight's change over a few large SGD steps, which are then undone."""
        start, gradients = {name: x.detach().clone() for name, x in self.weights.items()}, Arrays()
        for _ in range(STEPS):
            found = torch.autograd.grad(self.loss(narrow), list(self.weights.values()))
            gradients = gradients or {name: x.cpu().numpy() for name, x in zip(start, found, strict=True)}
            for x, gradient in zip(self.weights.values(), found, strict=True):
                x.data -= rate * gradient
        changes = {name: (x.data - start[name]).cpu().numpy() for name, x in self.weights.items()}
        for name, x in self.weights.items():
            x.data.copy_(start[name])
        return gradients, changes


def read(session: gk.Session, reader: Callable[[str], np.ndarray]) -> Arrays:
    return merged({name: reader(name) for name in session.param_names()})


def trained(session: gk.Session, batch: Arrays) -> tuple[Arrays, Arrays]:
    start = read(session, session.read_param)
    for name, ids in batch.items():
        session.set_input(name, ids)
    session.backward()
    gradients = read(session, session.read_param_grad)
    for _ in range(STEPS):
        session.step()
    return gradients, {name: x - start[name] for name, x in read(session, session.read_param).items()}


def errors(ours: tuple[Arrays, Arrays], peer: Peer, precision: str) -> list[float]:
    """Our distance from PyTorch in f32 over the one allowed, for the worst gradient and the worst change."""
    exact = peer.trained(LARGE_RATES[precision], narrow=False)
    theirs = peer.trained(LARGE_RATES[precision], narrow=True) if precision == "bf16" else exact
    norm = np.linalg.norm
    return [
        float(np.max([norm(a[n] - x) / max(TOLERANCE * norm(x), 2 * norm(b[n] - x)) for n, x in c.items()]))
        for a, b, c in zip(ours, theirs, exact, strict=True)
    ]


def prepared(name: str) -> tuple[gk.Graph, Arrays]:
    graph = WORKLOADS[name].graph()
    vocabulary, rng = next(iter(graph.parameters.values())).shape[0], np.random.default_rng(0)
    batch = {each: zipf_ids(rng, vocabulary, tensor.shape) for each, tensor in graph.inputs.items()}
    return graph, batch


def check(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    (graph, batch), device, precision = prepared(name), args.device, args.precision
    optimizer = gk.Optimizer.sgd(LARGE_RATES[precision])
    with gk.build_session(graph, device=device, precision=precision, optimizer=optimizer) as session:
        peer = Peer(read(session, session.read_param), batch, home(device))
        gradient, change = errors(trained(session, batch), peer, precision)
    row = {"gradient_error_over_allowed": gradient, "change_error_over_allowed": change}
    if not (gradient <= 1 and change <= 1):
        raise SystemExit(f"{name} does not agree with PyTorch: {row}")
    yield row


def steps(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    rule = WORKLOADS[name].optimizer.with_grad_clip(args.clip)
    keywords = {"device": args.device, "precision": args.precision, "optimizer": rule}
    (graph, batch), start = prepared(name), time.perf_counter()
    session = gk.build_session(graph, tuning=not args.tune, **keywords)
    row: dict[str, Any] = {"build_s": time.perf_counter() - start}
    peer = Peer(read(session, session.read_param), batch, "cuda")
    session.step(batch)

    # Our build has imported its compiler, and this imports PyTorch's.
    start = time.perf_counter()
    torch.compiler.reset()
    importing = time.perf_counter() - start
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    ours, theirs = repeated(session.step, session.wait), peer.runner(args.precision == "bf16", args.clip)
    row["pytorch_compile_s"] = importing + time.perf_counter() - start
    count = steps_in_a_round(ours, 0.1)
    row |= in_turns({"step_us": (ours, count), "pytorch_best_us": (theirs, count)})
    yield row | {
        "ratio": row["pytorch_best_us"] / row["step_us"],
        "predicted_mib": session.memory_summary().total >> 20,
        "mib": mebibytes_released(session.close, lambda: torch.cuda.mem_get_info()[0]),
        "pytorch_mib": torch.cuda.max_memory_allocated() >> 20,
    }
    if args.tune:
        yield tuned.after_tuning(graph, keywords, batch, args.tune, theirs, count)


SECTIONS = {section.__name__: section for section in (steps, check)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--device", choices=("cuda", "vulkan"), default="cuda")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--clip", type=float, help="the timed steps clip their gradients to this global norm")
    tuned.add_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update({variable: os.path.join(folder, variable) for variable in CACHES})
        for name, section in itertools.product(args.workload, args.only):
            for row in SECTIONS[section](name, args):
                print(json.dumps({"workload": name, "card": torch.cuda.get_device_name()} | row), flush=True)


if __name__ == "__main__":
    main()
