"""A Session's checkpoint, to a file and from one, on any number of ranks."""

from pathlib import Path

from ...frontend.analysis import parameter_info
from ...frontend.importers.torch_names import names_of
from ..distributed.saving import SAVING, read_together, write_together
from ..engine.engine import Engine
from . import contents, finite, torch_weights
from .contents import Checkpoint
from .upgrading import upgraded


def save(engine: Engine, path: Path, frozen: bool = True) -> None:
    """Of several ranks the leader writes it, and needs the others only for their shards."""
    state, left_out = engine.state, () if frozen else parameter_info.unchanging(engine.graph)

    def store(saved: Checkpoint) -> None:
        finite.check_replaceable(path, finite.broken_weights(engine) + finite.broken_sums(engine))
        contents.write(saved, path)

    if state.schema.sharded:
        write_together(state, contents.view(state, left_out), store)
    else:
        state.ranks.behind(SAVING, lambda: store(contents.view(state, left_out)))


def read_for(engine: Engine, path: Path) -> Checkpoint:
    """With the names and layouts of the engine's graph, if PyTorch wrote it."""
    saved = upgraded(engine, contents.read(path))
    shapes = {name: x.type.shape for name, x in engine.state.parameters.items()}
    weights = torch_weights.converted(saved, shapes, names_of(engine.graph), path)
    return saved.with_weights(weights)


def load(engine: Engine, path: Path) -> None:
    saved = read_together(engine.state.ranks, lambda: read_for(engine, path))
    assert saved
    if saved.header and saved.header.left_out:
        # The frozen weights that it must fit are the leader's, which the others may not have yet.
        engine.align()
    contents.restore(engine.state, saved, f"the checkpoint {path}")
    header, trained = saved.header, set(engine.state.schema.trained)
    engine.state.counters.position_loaded = bool(header and set(header.trained) == trained)
    engine.unbind_stale_steps()
