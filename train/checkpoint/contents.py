"""Checkpoints: safetensors with each parameter under its own name, and the training state beside them."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ir.state import slots, update_rule
from ...ir.state.precision import SCALE, SKIPPED, STREAK
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import file_errors, replacing
from ...ir.types import TensorType, show
from ..distributed.shards import read_moment, write_moment
from ..engine.arrays import read_word, to_storage, word
from ..engine.state import State
from ..optim.traced import rule_of
from .header import Header, header_of, metadata_of
from .stored_optimizer import with_functions
from .tensor_file import Metadata, Outline, Tensors, checksum, read_tensors, write_tensors

log = logging.getLogger("gradkiln")

STATE = "gradkiln/"


class Checkpoint(NamedTuple):
    """A file's contents. One of weights alone has no header, and may have another program's `metadata`."""

    tensors: Mapping[str, Any]
    header: Header | None = None
    metadata: Metadata | None = None

    def weights(self) -> Tensors:
        return Tensors.of(self.tensors).only(name for name in self.tensors if not name.startswith(STATE))

    def with_weights(self, weights: Tensors) -> "Checkpoint":
        own = Tensors.of(self.tensors)
        outlines = weights.outlines | own.only(name for name in own if name.startswith(STATE)).outlines
        tensors = Tensors(outlines, lambda name: (weights if name in weights else own)[name])
        return self._replace(tensors=tensors)

    def training_state(self) -> dict[str, np.ndarray]:
        return {name: self.tensors[name] for name in self.tensors if name.startswith(STATE)}


def view(state: State, left_out: Collection[str] = ()) -> Checkpoint:
    """Its tensors are read from the device as they are asked for, so it holds until the state changes."""
    names = list(state.parameters)
    state.counters.recount()
    state.check_set(names)
    state.check_not_averaged(names, "save")
    reserved = [name for name in names if name.startswith(STATE) or name == "__metadata__"]
    if reserved:
        raise InputError(f"a checkpoint cannot hold a parameter named {listed(reserved)}")
    moments = state.moment_types()
    kept = {name: each for name, each in state.parameters.items() if name not in left_out}
    homes = {STATE + slot: slot for slot in moments}
    if state.averages_started:
        homes |= {STATE + slot: slot for slot in _average_slots(state)}
    types = state.schema.types | moments

    def read_tensor(name: str) -> Any:
        if name in kept:
            return kept[name].read(state.device)
        slot = homes[name]
        return read_moment(state, slot, types[slot]) if slot in moments else state.read(slot)

    outlines = {name: Outline(x.type.shape, x.storage or x.type.dtype) for name, x in kept.items()}
    outlines |= {name: Outline(types[slot].shape, types[slot].dtype) for name, slot in homes.items()}
    header = Header(
        seed=state.seed(),
        draws=int(state.read(slots.DRAWS)),
        evaluation_draws=read_word(state.device, state.evaluation_draws),
        checksums={},
        steps=state.counters.steps,
        optimizer=state.optimizer,
        trained=list(state.schema.trained),
        multipliers=dict(state.multipliers),
        pace=state.counters.progress(),
        left_out={name: _mark(state, name) for name in left_out},
        version=2 if left_out or state.schema.precision.stored else 1,
    )
    if state.schema.precision.adapts:
        header.loss_scale = float(state.read(SCALE))
        header.good_steps, header.skipped_steps = int(state.read(STREAK)), int(state.read(SKIPPED))
    return Checkpoint(Tensors(outlines, read_tensor), header)


def _mark(state: State, name: str) -> tuple[str, int]:
    """Memory that is lent may change unseen, so its checksum is never remembered."""
    parameter = state.parameters[name]
    if parameter.checksum is None or state.lent:
        parameter.checksum = checksum(parameter.read(state.device))
    return parameter.storage or parameter.type.dtype, parameter.checksum


def _other_base(state: State, left_out: Mapping[str, tuple[str, int]]) -> list[str]:
    """How the model's frozen weights differ from those that a file was saved beside."""
    lacking = [name for name in left_out if name not in state.parameters or not state.parameters[name].is_set]
    if lacking:
        return [f"it was saved without its frozen weights, and the model has no values for {listed(lacking)}"]
    for name, (storage, _) in left_out.items():
        if storage != (now := state.parameters[name].storage or state.parameters[name].type.dtype):
            return [
                f"it was saved without its frozen weights, with {name!r} as {storage}, which is {now} here"
            ]
    changed = [name for name, mark in left_out.items() if _mark(state, name) != mark]
    return [f"it was saved without its frozen weights, and the base has changed in {listed(changed)}"] * bool(
        changed
    )


def weights_wanted(state: State, checkpoint: Checkpoint) -> dict[str, TensorType]:
    left_out = checkpoint.header.left_out if checkpoint.header else {}
    return {name: type for name, type in state.schema.parameters.items() if name not in left_out}


def misfits(
    state: State, checkpoint: Checkpoint, others: Mapping[str, TensorType] | None = None
) -> list[str]:
    """What keeps the model from taking its weights, and those other tensors."""
    problems = differences(weights_wanted(state, checkpoint) | dict(others or {}), checkpoint.tensors)
    return problems or _other_base(state, checkpoint.header.left_out if checkpoint.header else {})


def write(checkpoint: Checkpoint, path: Path, like: Path | None = None) -> None:
    """A new file has the permissions of `like`."""
    header = checkpoint.header

    def metadata_for(checksums: dict[str, int]) -> Metadata | None:
        return metadata_of(header and dataclasses.replace(header, checksums=checksums))

    with file_errors(f"cannot write the checkpoint {path}", ValueError), replacing(path, like) as file:
        write_tensors(file, Tensors.of(checkpoint.tensors), metadata_for)


def restore(state: State, checkpoint: Checkpoint, source: str) -> None:
    """One of weights alone, or one that trained other parameters, starts the optimizer afresh."""
    state.check_not_averaged(list(state.parameters), "load")
    tensors, header = checkpoint.tensors, checkpoint.header
    types = state.schema.parameters
    optimizer = header.optimizer if header and set(header.trained) == set(state.schema.trained) else None
    kept = {}
    if optimizer:
        optimizer = with_functions(optimizer, state.optimizer, source)
        kept = dict(rule_of(optimizer, {name: types[name] for name in state.schema.trained}).moments)
    averages = state.ema_decay is not None and all(STATE + slot in tensors for slot in _average_slots(state))
    if averages:
        kept |= {update_rule.average(name): types[name] for name in state.schema.trained}
    problems = misfits(state, checkpoint, {STATE + slot: type for slot, type in kept.items()})
    if problems:
        raise DataError(f"{source} does not fit this model:\n  " + "\n  ".join(problems))

    if optimizer:
        state.set_optimizer(optimizer)
    for name in weights_wanted(state, checkpoint):
        state.assign(name, tensors[name])
    moments = state.moment_types()
    for slot, type in kept.items():
        if slot in moments:
            write_moment(state, slot, to_storage(tensors[STATE + slot], type.dtype))
        else:
            state.write(slot, to_storage(tensors[STATE + slot], type.dtype))
    state.averages_started = averages
    if header and optimizer:
        state.counters.set_steps(header.steps)
        state.counters.restore_progress(header.pace)
        state.set_skipped(header.skipped_steps)
        if header.loss_scale is not None and state.schema.precision.adapts:
            state.set_loss_scale(header.loss_scale, header.good_steps)
        for name in state.schema.trained:
            state.set_multiplier(name, header.multipliers.get(name, 1.0))
    elif state.optimizer:
        log.info("%s has no optimizer state for these parameters, so the optimizer starts afresh", source)
        state.restart_optimizer()
    if header and (optimizer or not (header.trained or state.optimizer)):
        state.set_seed(header.seed)
        state.write(slots.DRAWS, word(header.draws))
        state.device.write(state.evaluation_draws, word(header.evaluation_draws))


def _average_slots(state: State) -> list[str]:
    return [update_rule.average(name) for name in state.schema.trained]


def read(path: Path) -> Checkpoint:
    """The whole file is checked, but its tensors are read again as they are asked for."""
    import safetensors

    if not path.is_file():
        raise DataError(f"there is no checkpoint file at {path}")
    try:
        tensors, metadata = read_tensors(path)
        header = header_of(metadata, path)
    except OSError as error:
        raise DataError(f"cannot read the checkpoint {path}: {error}") from None
    except (
        safetensors.SafetensorError,
        InputError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        with path.open("rb") as start:
            if start.read(4) == b"PK\x03\x04":
                raise DataError(
                    f"the checkpoint {path} is not safetensors but a zip archive, as torch.save writes; "
                    "save weights with safetensors.torch.save_file"
                ) from None
        raise DataError(f"the checkpoint {path} is damaged or is not safetensors: {error}") from None
    if header:
        changed = [name for name in tensors if header.checksums.get(name) != checksum(tensors[name])]
        if changed:
            raise DataError(
                f"the checkpoint {path} is damaged: {listed(changed)} does not match its checksum"
            )
    return Checkpoint(tensors, header, metadata)


def differences(wanted: Mapping[str, TensorType], tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Weights and their state are float32, which any real numbers fit, so no values are read."""
    problems, outlines = [], Tensors.of(tensors).outlines
    if missing := [name for name in wanted if name not in tensors]:
        problems.append(f"it lacks {listed(missing)}")
    if extra := [name for name in tensors if name not in wanted and not name.startswith(STATE)]:
        problems.append(f"the model has no {listed(extra)}")
    for name in filter(tensors.__contains__, wanted):
        (shape, dtype), type = outlines[name], wanted[name]
        if shape != type.shape or dtype.startswith("complex"):
            problems.append(f"{name!r} is {dtype}{show(shape)} in the file, but {type} in the model")
    return problems
