"""What the ranks must have in common, as facts for Ranks.agree."""

import numpy as np

from ...frontend.analysis import graph_digest
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from ..build.compiler import Compiler
from ..data.loader import DataLoader, DatasetLoader, arrays_of, sampler_of
from ..engine.state import State
from ..optim.schedules import describe_schedule
from .ranks import Ranks

_DIGEST = 8
_COMPARED_SAMPLES = 16
# Machines may round the same preparation of the data differently.
_ROUNDING = 1e-5


def describe_graph(compiler: Compiler, state: State) -> dict[str, object]:
    """Those that a person can read come first."""
    graph, trained = compiler.graph, set(state.schema.trained)
    return {
        **{
            f"input {name!r}": TensorType(tensor.shape, tensor.dtype) for name, tensor in graph.inputs.items()
        },
        **{
            f"parameter {name!r}": f"{type}{' (not trained)' * (name not in trained)}"
            for name, type in state.schema.parameters.items()
        },
        "the loss": f"output {compiler.loss}",
        "reduction": compiler.reduction,
        "precision": state.schema.precision.name,
        "stored weights": state.schema.precision.stored,
        "loss scaling": state.schema.precision.scaled,
        "ema_decay": state.ema_decay,
        **{
            f"the graph's {part}": f"digest {digest[:_DIGEST]}"
            for part, digest in graph_digest.fingerprint(graph).items()
        },
    }


def describe_state(state: State) -> dict[str, object]:
    return {
        "optimizer": state.optimizer,
        "what the optimizer computes": state.schema.update
        and f"digest {state.schema.update.digest[:_DIGEST]}",
        **{f"the rate multiplier of {name!r}": f for name, f in sorted(state.multipliers.items()) if f != 1},
        "schedule": describe_schedule(state.counters.schedule),
        "the schedule's step": state.counters.position,
        "steps so far": state.counters.steps,
        "grad_sharded": state.schema.sharded,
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


def _sums(array: np.ndarray, rows: np.ndarray) -> list[list[float]]:
    """Of each row, by weights that tell its positions apart, and of its magnitudes likewise."""
    weights = np.linspace(1, 2, array[0].size)
    flat = (np.nan_to_num(array[row].astype("float64").ravel(), posinf=0, neginf=0) for row in rows)
    return [[float(each @ weights), float(np.abs(each) @ weights)] for each in flat]


def agree_on_data(ranks: Ranks, loader: DataLoader, split: str) -> None:
    """By a few samples. Each rank takes a part of its arrays, so different ones would leave samples out."""
    arrays = {} if isinstance(loader, DatasetLoader) else arrays_of(loader, "the data", "the labels")
    rows = np.linspace(0, sampler_of(loader).stored - 1, _COMPARED_SAMPLES).astype(int)
    sums = {name: _sums(array, rows) for name, array in arrays.items()}
    first, *others = ranks.collect("comparing its data with the others'", sums)
    for rank, other in enumerate(others, 1):
        for name in sorted(first.keys() & other.keys()):
            ours, theirs = np.array(first[name]), np.array(other[name])
            if (np.abs(ours - theirs) > _ROUNDING * ours[:, 1:]).any():
                raise InputError(
                    f"the ranks hold different {split} arrays ({name!r} on ranks 0 and {rank}), and each "
                    f"would use only 1/{ranks.size} of its own: give every rank the whole data set in the "
                    "same order, and seed whatever makes or shuffles it"
                )
