"""Checking that a checkpoint belongs to the fit at hand, and going on from it."""

import dataclasses
import hashlib
import logging
from pathlib import Path

from ....frontend.analysis import graph_digest
from ....ir.support.checks import listed
from ....ir.support.errors import DataError
from ...checkpoint import contents
from ...checkpoint.contents import Checkpoint
from ...checkpoint.stored_optimizer import has_functions
from ...checkpoint.upgrading import upgraded
from ...data.loader import DataLoader, sampler_of
from ...engine.state import State
from ...optim.optimizer import Optimizer
from ...optim.schedules import describe_schedule
from ...session import Session, engine_of
from ..settings import Settings
from .artifacts import NEW_DATA, other_data
from .checkpoints import Place
from .digests import VALIDATION, Digest, differing

log = logging.getLogger("gradkiln")

NO_SPLIT = "none"

# Which batches an epoch has. They cannot change in the middle of one, except along with the ranks.
_DATA_PARTS = ("samples", "batch size", "batches", "shuffling", "validation split")
_RANK_PARTS = ("batch size", "batches")


def describe(session: Session, loader: DataLoader, split: str) -> dict[str, str]:
    engine = engine_of(session)
    shuffling = sampler_of(loader).describe_shuffling()
    data = map(str, (loader.num_samples, loader.batch_size, len(loader), shuffling, split))
    return dict(zip(_DATA_PARTS, data, strict=True)) | {
        "ranks": str(engine.state.ranks.size),
        "schedule": describe_schedule(engine.state.counters.schedule),
        "graph": hashlib.sha256(
            repr(graph_digest.fingerprint(engine.graph, marks=False)).encode()
        ).hexdigest()[:8],
    }


def describe_updates(state: State) -> dict[str, str]:
    """What a checkpoint holds too, and so would overwrite."""
    multipliers = {name: factor for name, factor in sorted(state.multipliers.items()) if factor != 1}
    return {"optimizer": repr(state.optimizer), "rate multipliers": repr(multipliers)}


def read_latest(path: Path) -> Checkpoint:
    try:
        return contents.read(path)
    except DataError as error:
        raise DataError(f"{error}. Move it away to resume from the one before it") from None


def _other_parts(place: Place, changes: dict[str, str], data: Digest, validates: bool) -> list[str]:
    """What shows that the checkpoint's fit had other data."""
    validated = any(record.valid for record in place.history)
    parts = [part for part in differing(place.data, data) if validated or not part.startswith(VALIDATION)]
    if "validation split" in changes:
        # Epochs could not be compared, and a new split would hold out samples that were trained on.
        return parts + [changes["validation split"]] * validates
    return parts + ([changes["samples"]] if "samples" in changes and not place.data else [])


def resume(
    session: Session, saved: Checkpoint, path: Path, start: Place, settings: Settings, validates: bool
) -> Place:
    """`start` is where the fit would begin with no checkpoint. Other settings take effect, with a warning."""
    setup = start.setup
    engine = engine_of(session)
    state, optimizer, multipliers = engine.state, engine.state.optimizer, dict(engine.state.multipliers)
    saved = upgraded(engine, saved)
    place = Place.of(saved, path)
    place.setup.setdefault("ranks", "1")
    assert saved.header and optimizer
    changes = {
        part: f"{part}: {place.setup.get(part)} then, {now} now"
        for part, now in setup.items()
        if place.setup.get(part) != now
    }
    problems = contents.misfits(state, saved)
    if not problems and (others := set(saved.header.trained) ^ set(state.schema.trained)):
        problems.append(f"only one of the two trains {listed(sorted(others))}")
    fixed = [part for part in _DATA_PARTS if not ("ranks" in changes and part in _RANK_PARTS)]
    rearranged = [changes[part] for part in fixed if part in changes and place.tally.steps]
    other = _other_parts(place, changes, start.data, validates)
    is_new = settings.new_data and bool(other or not place.data)
    if other and not is_new and not problems:
        raise other_data(path, other + [f"mid-epoch, {each}" for each in rearranged if each not in other])
    if not is_new:
        problems += [f"it is mid-epoch, and differs in {each}" for each in rearranged]
    if problems:
        raise DataError(
            f"the checkpoint {path} does not fit this run; to start afresh, use another folder:\n  "
            + "\n  ".join(problems)
        )
    if is_new:
        if rearranged:
            place.cut_epoch_short()
        if place.epoch >= settings.epochs:
            raise DataError(
                f"{NEW_DATA} goes on from {path}, which leaves none of {settings.epochs} epochs to train: "
                f"ask for more than {place.epoch}"
            )
        place.data, place.first_epoch = {}, place.epoch
    if saved.header.optimizer and not has_functions(saved.header.optimizer, optimizer):
        # The state of a rule that is gone is dropped, as that of any other kind of optimizer would be.
        stand_in = Optimizer.sgd(0).with_accumulation(saved.header.optimizer.accumulation)
        saved = saved._replace(header=dataclasses.replace(saved.header, optimizer=stand_in))
    contents.restore(state, saved, f"the checkpoint {path}")
    if "optimizer" in changes:
        state.set_optimizer(optimizer)
    for name in state.schema.trained if "rate multipliers" in changes else ():
        state.set_multiplier(name, multipliers.get(name, 1.0))
    engine.unbind_stale_steps()
    if changes:
        log.warning("resuming with other settings: %s", "; ".join(changes.values()))
    if "validation split" in changes and setup["validation split"] != NO_SPLIT:
        log.warning("the validation data may now hold samples that the model has been trained on")
    if any(part.startswith(VALIDATION) for part in start.data):
        place.data = {}
    # The history outlasts validation data that is dropped, and so does its digest.
    dropped = {part: value for part, value in place.data.items() if part.startswith(VALIDATION)}
    place.setup, place.data = setup, dropped | start.data
    return place
