"""What the ranks must have in common, as facts for Ranks.agree."""

import logging
import zlib

import numpy as np

from ...frontend.analysis import graph_info
from ..build.compiler import Compiler
from ..data.loader import DataLoader, DatasetLoader, arrays_of, sampler_of
from ..engine.state import State
from ..optim.schedules import is_pure
from .ranks import Ranks

log = logging.getLogger("gradkiln")

_DIGEST = 8
_COMPARED_SAMPLES = 16


def describe_graph(compiler: Compiler, state: State) -> dict[str, object]:
    """Those that a person can read come first."""
    graph, trained = compiler.graph, set(state.layout.trained)
    return {
        **{f"input {name!r}": tensor._type for name, tensor in graph.inputs.items()},
        **{
            f"parameter {name!r}": f"{type}{' (not trained)' * (name not in trained)}"
            for name, type in state.layout.parameters.items()
        },
        "the loss": f"output {compiler.loss}",
        "reduction": compiler.reduction,
        "precision": state.layout.precision.name,
        "loss scaling": state.layout.precision.scaled,
        "ema_decay": state.ema_decay,
        **{
            f"the graph's {part}": f"digest {digest[:_DIGEST]}"
            for part, digest in graph_info.fingerprint(graph).items()
        },
    }


def describe_state(state: State) -> dict[str, object]:
    schedule = state.counters.schedule
    return {
        "optimizer": state.optimizer,
        **{f"the rate multiplier of {name!r}": f for name, f in sorted(state.multipliers.items()) if f != 1},
        "schedule": repr(schedule) if schedule is None or is_pure(schedule) else "a function",
        "the schedule's step": state.counters.position,
        "steps so far": state.counters.steps,
        "grad_sharded": state.layout.sharded,
    }


def describe_loader(loader: DataLoader | None, split: str) -> dict[str, object]:
    if loader is None:
        return {}
    facts = {
        "samples": loader.num_samples,
        "batch size": loader.batch_size,
        "shuffling": sampler_of(loader).describe_shuffling(),
        "drop_last": sampler_of(loader).drop_last,
    }
    return {f"{split} {name}": fact for name, fact in facts.items()}


def warn_of_other_data(ranks: Ranks, loader: DataLoader) -> None:
    """It looks at a few samples only. Made-up data may well differ, so this is no refusal."""
    arrays = {} if isinstance(loader, DatasetLoader) else arrays_of(loader, "the data", "the labels")
    rows = np.linspace(0, sampler_of(loader).stored - 1, _COMPARED_SAMPLES).astype(int)
    checksums = {name: zlib.crc32(array[rows].tobytes()) for name, array in arrays.items()}
    first, *others = ranks.collect("comparing its data with the others'", checksums)
    if any(other != first for other in others):
        log.warning(
            "the ranks hold different arrays, and each trains on only 1/%d of its own in an epoch: "
            "give every rank the whole data set, in the same order",
            ranks.size,
        )
