"""Ways to run one PyTorch training loop, and jobs for `side_by_side` that check and time them."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.ir.state.precision import PRECISIONS

from benchmarks.common.agreement import STEPS
from benchmarks.common.imported_models import Batch
from benchmarks.common.peers import TorchMlp, home
from benchmarks.common.side_by_side import Fields
from benchmarks.common.timing import microseconds, repeated, steps_in_a_round
from benchmarks.common.workloads import Mlp

Step = Callable[[Batch], Any]
Optimizers = Callable[[torch.nn.Module], list[torch.optim.Optimizer]]

_RATE, _DECAY = 1e-4, 0.01
_BATCHES = 4
_ROUND_SECONDS = 0.2


class Workload(Protocol):
    def make(self, dropout: bool = True) -> tuple[Any, Batch]: ...


class _Regression(torch.nn.Module):
    def __init__(self, peer: TorchMlp) -> None:
        super().__init__()
        self.model, self.loss = peer.model, peer.loss

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.loss(self.model(x), labels)


@dataclass(frozen=True)
class MlpWorkload:
    mlp: Mlp

    def make(self, dropout: bool = True) -> tuple[Any, Batch]:
        x, labels = map(torch.from_numpy, self.mlp.data(1))
        return _Regression(TorchMlp(self.mlp)), {"x": x, "labels": labels}


class Setting(NamedTuple):
    workload: Workload
    device: str
    precision: str
    optimizers: Optimizers

    @property
    def home(self) -> str:
        """Where the script's tensors lie."""
        return "cpu" if self.device == "vulkan" else self.device

    def for_pytorch(self) -> "Setting":
        return self._replace(device=home(self.device))


def _trained(module: torch.nn.Module) -> list[Any]:
    return [x for x in module.parameters() if x.requires_grad]


def sgd(module: torch.nn.Module) -> list[Any]:
    return [torch.optim.SGD(_trained(module), 100 * _RATE)]


def adamw(module: torch.nn.Module) -> list[Any]:
    return [torch.optim.AdamW(_trained(module), _RATE, weight_decay=_DECAY, fused=True)]


def muon(module: torch.nn.Module) -> list[Any]:
    """For the matrices of all layers but the embeddings, with AdamW for the rest."""
    tables = {each.weight for each in module.modules() if isinstance(each, torch.nn.Embedding)}
    matrices = {x: None for x in _trained(module) if x.ndim == 2 and x not in tables}
    rest = [x for x in _trained(module) if x not in matrices]
    return [torch.optim.Muon(list(matrices), 100 * _RATE), torch.optim.AdamW(rest, _RATE, fused=True)]


def _scheduled(step: Step, optimizers: list[Any]) -> Step:
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 10**6) for each in optimizers]

    def scheduled(batch: Batch) -> None:
        step(batch)
        for scheduler in schedulers:
            scheduler.step()

    return scheduled


def script(module: Any, _: Batch, setting: Setting, **compilation: Any) -> Step:
    """The plain loop, with `torch.compile` if that is given any keywords."""
    optimizers = setting.optimizers(module)
    model = torch.compile(module, dynamic=False, **compilation) if compilation else module

    def step(batch: Batch) -> None:
        with torch.autocast(setting.device, torch.bfloat16, enabled=setting.precision == "bf16"):
            loss = model(**batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return _scheduled(step, optimizers)


def one_plan(module: Any, _: Batch, setting: Setting) -> Step:
    optimizers = setting.optimizers(module)
    step = gk.compile(module, optimizers, device=setting.device, precision=setting.precision, tuning=False)
    return _scheduled(lambda batch: step(**batch), optimizers)


Loop = Callable[[Any, Batch, Setting], Step]
back_end: Loop = partial(script, backend="gradkiln")
reduce_overhead: Loop = partial(script, mode="reduce-overhead")


def _prepared(setting: Setting, dropout: bool, dtype: Any = torch.float32) -> tuple[Any, list[Batch]]:
    """The batches are on the device already, and have the same rows in other orders."""
    module, batch = setting.workload.make(dropout)
    batch = {name: x.to(setting.home, dtype if x.is_floating_point() else None) for name, x in batch.items()}
    batches = [{name: x.roll(n, 0) for name, x in batch.items()} for n in range(_BATCHES)]
    return module.to(setting.home, dtype), batches


def _milliseconds(step: Callable[[], Any], wait: Callable[[], Any]) -> Fields:
    run = repeated(step, wait)
    return {"ms": microseconds(run, steps_in_a_round(run, _ROUND_SECONDS)) / 1e3}


def timed(loop: Loop, setting: Setting) -> Iterator[Fields]:
    setting = setting if loop is one_plan else setting.for_pytorch()
    (module, batches), start = _prepared(setting, True), time.perf_counter()
    step, wait = loop(module, batches[0], setting), torch.get_device_module(setting.home).synchronize
    wait = open_device("vulkan").wait if setting.device == "vulkan" else wait
    step(batches[0])
    wait()
    # Other builds share the card.
    torch.cuda.empty_cache()
    yield {"build_s": time.perf_counter() - start}
    for batch in batches:
        step(batch)
    endless = itertools.cycle(batches)
    yield _milliseconds(lambda: step(next(endless)), wait)


def bare_session(setting: Setting) -> Iterator[Fields]:
    """With AdamW at one rate, on one batch that stays where it is."""
    (module, batch), start = setting.workload.make(), time.perf_counter()
    session = gk.build_session(
        gk.from_torch(module, batch, named_sizes={}),
        device=setting.device,
        precision=setting.precision,
        optimizer=gk.Optimizer.adamw(_RATE, weight_decay=_DECAY),
        tuning=False,
    )
    session.step({name: x.numpy() for name, x in batch.items()})
    yield {"build_s": time.perf_counter() - start}
    yield _milliseconds(session.step, session.wait)


def _change(loop: Loop, setting: Setting, dtype: Any = torch.float32) -> torch.Tensor:
    setting = setting if loop is one_plan else setting.for_pytorch()
    module, batches = _prepared(setting, False, dtype)
    start, step = (
        torch.nn.utils.parameters_to_vector(_trained(module)).detach(),
        loop(module, batches[0], setting),
    )
    for batch in batches[:STEPS]:
        step(batch)
    return (torch.nn.utils.parameters_to_vector(_trained(module)).detach() - start).double().cpu()


def checked(loop: Loop, setting: Setting) -> Iterator[Fields]:
    """The weights' change over a few steps with no dropout, beside the script's at the next higher precision.

    It may be off by the precision's tolerance, or by twice as much as the script's is. Muon works in bf16.
    """
    torch.backends.cudnn.allow_tf32 = False
    is_muon = setting.optimizers is muon
    setting = setting if is_muon else setting._replace(optimizers=sgd)
    finer = torch.float64 if setting.precision == "fp32" else torch.float32
    exact = _change(script, setting._replace(precision="fp32"), finer)
    ours, theirs = (float((_change(each, setting) - exact).norm() / exact.norm()) for each in (loop, script))
    allowed = max(PRECISIONS["bf16" if is_muon else setting.precision].tolerance, 2 * theirs)
    yield {"agrees": ours <= allowed, "distance": ours, "allowed": allowed}
