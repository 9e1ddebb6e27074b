"""The leader alone touches checkpoint files, so the ranks need no file system in common."""

from collections.abc import Callable

import numpy as np

from ...ir.state.packed import Packed
from ...ir.state.storage import STORAGES, stored_type
from ...ir.support.errors import GradkilnError
from ..checkpoint import contents
from ..checkpoint.contents import Checkpoint
from ..checkpoint.header import header_of, metadata_of
from ..checkpoint.tensor_file import Outline, Tensors
from ..engine.state import State
from .ranks import Ranks

SAVING, _LOADING = "saving a checkpoint", "loading a checkpoint"


def write_together(state: State, saved: Checkpoint, store: Callable[[Checkpoint], object]) -> None:
    """The leader stores a view of the state, while every rank gives its shards, one tensor after another.

    `store` reads each tensor at most once, and in order. A GradkilnError from it is raised on every rank.
    """
    tensors, failure = Tensors.of(saved.tensors), None
    sharded = (contents.STATE + slot for slot in state.moment_types() if state.schema.is_sharded(slot))
    ungathered = dict.fromkeys(name for name in sharded if name in tensors)

    def read(name: str) -> np.ndarray:
        ungathered.pop(name, None)
        return tensors[name]

    def report() -> None:
        if failure:
            raise failure

    try:
        if state.ranks.leads:
            store(saved._replace(tensors=Tensors(tensors.outlines, read)))
    except GradkilnError as error:
        failure = error
    # The others cannot know that the leader has stopped, so it joins them to the end.
    for name in list(ungathered):
        read(name)
    state.ranks.led(SAVING, report)


def read_together(ranks: Ranks, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """What the leader's `read` gives, on every rank. All must ask for the same tensors in the same order."""
    saved = ranks.led(_LOADING, read)
    if ranks.size == 1:
        return saved
    told = saved and {
        "tensors": Tensors.of(saved.tensors).outlines,
        "metadata": metadata_of(saved.header),
    }
    told = ranks.collect(_LOADING, told)[0]
    if not told:
        return None
    outlines = {name: Outline(tuple(shape), dtype) for name, (shape, dtype) in told["tensors"].items()}

    def shared(name: str) -> np.ndarray | Packed:
        shape, storage = outlines[name]
        if storage in STORAGES:
            size = stored_type(shape, storage).nbytes // 4
            words = saved.tensors[name].words if saved else np.empty(size, "<u4")
            ranks.broadcast(_LOADING, words)
            return Packed(storage, shape, words)
        array = np.require(saved.tensors[name], requirements="C") if saved else np.empty(*outlines[name])
        ranks.broadcast(_LOADING, array)
        return array

    header = saved.header if saved else header_of(told["metadata"] or {}, "from the leader")
    return Checkpoint(Tensors(outlines, shared), header)
