"""Times SmolLM2-135M's greedy decoding at batch 1, with random weights, beside PyTorch with a static cache.

On CUDA both run in bf16, and PyTorch's step is compiled and replayed as a CUDA graph. On the CPU both run in
f32, and PyTorch is eager.

With `--model llama-1b` it times that shape in NF4 beside bf16 instead, and a large capacity beside a small.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from torch.nn import functional

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text

from benchmarks.common import heaviest
from benchmarks.common.peers import graphed
from benchmarks.common.side_by_side import Fields, side_by_side
from benchmarks.common.timing import Runner, in_turns, repeated
from benchmarks.inference import large_decoder
from benchmarks.training.language_models import HEAD_SIZE, Arrays, merged

SIZE = gk.models.SMOLLM2_135M
CAPACITY = 512
_DEADLINE = 1800
TOKENS = {"cuda": 256, "cpu": 32}
# With coordinate descent, the compiler also writes the matrix-vector products itself, and fuses them.
MODES = {
    "default": {},
    "coordinate-descent": {"coordinate_descent_tuning": True},
    "max-autotune": {"coordinate_descent_tuning": True, "max_autotune": True},
}
PROMPT, CHECKED = [5, 1000, 40000], 12


def random_weights() -> Arrays:
    """With matrices of [n_in, n_out]."""
    g, rng = gk.Graph(), np.random.default_rng(0)
    gk.models.Llama(g, SIZE)
    return {
        name: rng.standard_normal(x.shape, "float32") * 0.02 + (len(x.shape) == 1)
        for name, x in g.parameters.items()
    }


def as_published(weights: Arrays) -> Arrays:
    return {name: np.ascontiguousarray(x.T) if "proj" in name else x for name, x in weights.items()}


def loaded(weights: Arrays) -> gk.Graph:
    config = {
        "model_type": "llama",
        "vocab_size": SIZE.vocabulary,
        "num_hidden_layers": SIZE.layers,
        "hidden_size": SIZE.width,
        "intermediate_size": SIZE.hidden,
        "num_attention_heads": SIZE.heads,
        "num_key_value_heads": SIZE.kv_heads,
        "rope_theta": SIZE.rope_theta,
        "rms_norm_eps": SIZE.eps,
        "tie_word_embeddings": SIZE.tied,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(as_published(weights), Path(folder, "model.safetensors"))
        return gk.load_pretrained(folder)


class Peer:
    """Its token, position and caches stay on the device, as ours do."""

    def __init__(self, weights: Arrays, device: str, dtype: torch.dtype) -> None:
        def placed(x: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(x).to(device, dtype)

        self.weights = {name: placed(x) for name, x in weights.items()}
        rates = SIZE.rope_theta ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
        angles = np.tile(np.outer(np.arange(CAPACITY), rates), 2)
        self.cosines, self.sines = placed(np.cos(angles)), placed(np.sin(angles))
        shape = 1, SIZE.kv_heads, CAPACITY, HEAD_SIZE
        self.caches = [[placed(np.zeros(shape)) for _ in "kv"] for _ in range(SIZE.layers)]
        self.token, self.position = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, [SIZE.width], self.weights[f"{name}.weight"], SIZE.eps)

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * self.cosines[self.position] + torch.cat([-high, low], -1) * self.sines[self.position]

    @staticmethod
    def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        """Heads that share their keys pass as the queries of one head."""
        if not q.is_cuda:
            return functional.scaled_dot_product_attention(q, k, v, visible)
        # For one query, what the compiler makes of these sums is quicker than PyTorch's fused kernels.
        scores = (q[:, :, :, None].float() * k[:, :, None]).sum(-1) * HEAD_SIZE**-0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return (weights[..., None] * v[:, :, None]).sum(-2).to(q.dtype)

    def step(self) -> torch.Tensor:
        x = self.weights["model.embed_tokens.weight"][self.token]
        visible = (torch.arange(CAPACITY, device=x.device) <= self.position).view(1, 1, 1, -1)
        for n, (keys, values) in enumerate(self.caches):
            layer = f"model.layers.{n}"
            heads = self._linear(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.q_proj")
            q, k, v = heads.view(1, -1, 1, HEAD_SIZE).split([SIZE.heads, SIZE.kv_heads, SIZE.kv_heads], 1)
            keys[:, :, self.position], values[:, :, self.position] = self._rotated(k), v
            mixed = self._attention(
                self._rotated(q).reshape(1, SIZE.kv_heads, -1, HEAD_SIZE), keys, values, visible
            )
            x = x + self._linear(mixed.reshape(1, -1), f"{layer}.self_attn.o_proj")
            both = self._linear(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.gate_proj")
            gate, up = both.chunk(2, -1)
            x = x + self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        logits = self._linear(self._norm(x, "model.norm"), "model.embed_tokens")
        self.token.copy_(logits.argmax(-1))
        self.position += 1
        return logits

    def logits_after(self, tokens: list[int]) -> np.ndarray:
        self.position.zero_()
        for token in tokens:
            self.token.fill_(token)
            logits = self.step()
        return logits.float().cpu().numpy()

    def runner(self, mode: str) -> Runner:
        self.position.zero_()
        if self.token.is_cuda:
            steps = graphed(torch.compile(self.step, options=MODES[mode], fullgraph=True))
        else:
            steps = repeated(self.step, lambda: None)

        def run(count: int) -> None:
            self.position.zero_()
            steps(count)

        return run


@torch.no_grad()
def measure(device: str, mode: str, profile: bool) -> Iterator[Fields]:
    narrow, weights = device == "cuda", random_weights()
    graph, start = loaded(weights), time.perf_counter()
    generator = gk.Generator(graph, capacity=CAPACITY, device=device, precision="bf16" if narrow else "fp32")
    read = (PROMPT + generator.generate(PROMPT, CHECKED))[:-1]
    row: dict[str, Any] = {"device": torch.cuda.get_device_name() if narrow else "cpu"}
    row |= {"build_s": time.perf_counter() - start, "dispatches": len(last_text(generator).last_calls())}
    weights = as_published(merged(weights))
    exact = Peer(weights, device, torch.float32).logits_after(read)
    peer = Peer(weights, device, torch.bfloat16 if narrow else torch.float32)
    row["distance"] = float(abs(last_text(generator).scores() - exact).max())
    allowed = 2 * float(abs(peer.logits_after(read) - exact).max()) if narrow else 1e-3
    if not row["distance"] <= allowed:
        raise RuntimeError(
            f"the logits are {row['distance']:.2g} from PyTorch's, so the times would mean nothing"
        )
    runners = {"token_us": lambda count: generator.generate([0], count), "pytorch_us": peer.runner(mode)}
    yield row
    row |= in_turns({name: (run, TOKENS[device]) for name, run in runners.items()})
    if profile:
        print(*heaviest.of_last_token(generator), sep="\n", flush=True)
    yield row | {"ratio": row["pytorch_us"] / row["token_us"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=[*TOKENS, "vulkan"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--mode", choices=list(MODES), default="coordinate-descent", help="of torch.compile")
    parser.add_argument("--model", choices=["smollm2", "llama-1b"], default="smollm2")
    parser.add_argument("--tiny", action="store_true", help="a llama-1b that only tries the benchmark out")
    parser.add_argument("--profile", action="store_true", help="also print the heaviest kernels")
    args = parser.parse_args()
    if args.model == "llama-1b":
        job = partial(large_decoder.measure, args.device, args.tiny, args.profile)
    elif args.tiny or args.device not in TOKENS:
        parser.error("--tiny and --device vulkan need --model llama-1b")
    else:
        job = partial(measure, args.device, args.mode, args.profile)
    ((_, row),) = side_by_side({args.model: job}, _DEADLINE)
    print(json.dumps(row))
    raise SystemExit(int("error" in row))


if __name__ == "__main__":
    main()
