"""Times a step of an imported LSTM beside PyTorch's best, and of Mamba beside `transformers`' plain path.

On CUDA the steps are in bf16. On the CPU they are in f32, at smaller sizes, and both peers are eager.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gradkiln as gk

from benchmarks.common import imported_jobs
from benchmarks.common.imported_models import Batch, Model, Objective
from benchmarks.common.side_by_side import Fields, Job, share_the_cores
from benchmarks.common.timing import repeated
from benchmarks.training.imported import COLUMNS, paired, step_lines

_WORDS = 1000


class _Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(_WORDS, width), nn.Linear(width, _WORDS)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(x))[0]).flatten(0, 1)


@dataclass(frozen=True)
class _Lstm(Model):
    def make(self, dropout: bool = True) -> tuple[Objective, Batch]:
        torch.manual_seed(0)
        x, labels = torch.randint(_WORDS, (2, self.batch, self.length))
        return Objective(_Network(self.config["width"]), None), {"x": x, "labels": labels.flatten()}


_LSTM = _Lstm("", "lstm", 64, 64, {"width": 512})
_MAMBA = Model(
    "CausalLM", "mamba", 2, 2048, {"vocab_size": _WORDS, "hidden_size": 768, "num_hidden_layers": 4}
)
SUITES = {
    "cuda": {"lstm": _LSTM, "mamba": _MAMBA},
    "cpu": {
        "lstm": _Lstm("", "lstm", 16, 64, {"width": 128}),
        "mamba": replace(
            _MAMBA, length=256, config={**_MAMBA.config, "hidden_size": 32, "num_hidden_layers": 1}
        ),
    },
}


def _mamba(g: gk.Graph, theirs: Any) -> gk.models.Mamba:
    sizes = theirs.vocab_size, theirs.num_hidden_layers, theirs.hidden_size
    return gk.models.Mamba(g, gk.models.MambaConfig(*sizes))


def _eager_on_cuda(model: Model) -> Iterator[Fields]:
    """Its Python loop over the positions is too long for torch.compile."""
    module, batch = model.make()
    module, batch = module.cuda(), {name: x.cuda() for name, x in batch.items()}
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = module(**batch)
        loss.backward()
        optimizer.step()

    yield {"build_s": 0.0}
    run = repeated(step, torch.cuda.synchronize)
    run(1)
    start = time.perf_counter()
    run(1)
    yield {"ms": (time.perf_counter() - start) * 1e3, "mib": torch.cuda.max_memory_allocated() >> 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SUITES, default="cuda")
    parser.add_argument("--workload", nargs="+", choices=SUITES["cuda"], default=list(SUITES["cuda"]))
    parser.add_argument("--profile", action="store_true", help="list our heaviest kernels under each model")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for the builds")
    args = parser.parse_args()
    share_the_cores(args.device)
    jobs: dict[tuple[str, str], Job] = {}
    for name in args.workload:
        model = SUITES[args.device][name]
        on_cuda = imported_jobs.pytorch_best if name == "lstm" else _eager_on_cuda
        ours = partial(imported_jobs.ours, model, args.device, args.profile)
        jobs[name, "pytorch_"] = partial(
            on_cuda if args.device == "cuda" else imported_jobs.pytorch_eager, model
        )
        jobs[name, ""] = ours if name == "lstm" else partial(ours, partial(imported_jobs.of_our_own, _mamba))
    print(" " * 16 + "  ".join(heading for heading, _, _ in COLUMNS), flush=True)
    failed = False
    for row in paired(jobs, args.deadline):
        errors = [f"  {key}: {row[key]:.500}" for key in ("error", "pytorch_error") if key in row]
        print(step_lines(row), *errors, sep="\n", flush=True)
        failed |= bool(errors)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
