"""Gradients that stay on the device, for loops that compute them in one call and apply them in another.

    store = GradientStore(engine)
    session.backward(batch)
    grads = store.keep()            # outlives the next backward pass
    store.apply([grads, others])    # one update by their average; it does not advance the schedule

Call both after Runner.engine(), which submits the steps that are waiting.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...backends.runtime import Device, Memory, bind
from ...ir.state import slots
from ...ir.support.checks import check_name, listed
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from .arrays import from_bytes, stored
from .engine import Engine
from .replay import Replay

_SHARE = "blend:share"
_SPARE_SETS = 8


class Gradients(Mapping[str, np.ndarray]):
    """One gradient for each trained parameter, on the device. Looking one up copies it to the host."""

    def __init__(self, device: Device, types: Mapping[str, TensorType], memory: Mapping[str, Memory]) -> None:
        self._device, self._types, self._memory = device, types, memory

    def __getitem__(self, name: str) -> np.ndarray:
        return from_bytes(self._device.read(self._memory[name]), self._types[name])

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __repr__(self) -> str:
        return f"<Gradients of {len(self)} parameters on {self._device.spec.name}>"


class GradientStore:
    """The memory of a set that was dropped serves for a later one."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._device = engine, engine.device
        self._types = {name: engine.state.parameters[name].type for name in engine.state.schema.trained}
        self._spares: list[dict[str, Memory]] = []
        self._blend: tuple[Replay, dict[str, Memory], Memory] | None = None

    def keep(self) -> Gradients:
        """A copy of the gradients of the last backward pass."""
        if not self._engine.has_gradients:
            raise InputError("no gradients are kept: call backward first")
        memory = self._spares.pop() if self._spares else self._engine.state.allocate_gradients()
        del self._spares[_SPARE_SETS:]
        for name, target in memory.items():
            self._device.copy(target, self._engine.gradients[name])
        gradients = Gradients(self._device, self._types, memory)
        weakref.finalize(gradients, self._spares.append, memory)
        return gradients

    def apply(self, sets: Sequence[Mapping[str, Any]]) -> None:
        """A set may also come from another device, or be a dict of arrays: those go through the host."""
        if isinstance(sets, Mapping) or not np.iterable(sets) or not (sets := list(sets)):
            raise InputError("an update needs a list of at least one set of gradients")
        sources = [self._checked(each) for each in sets]
        self._check_equal_among_ranks(sources)
        bound = self._engine.prepare_apply()
        self._load(self._engine.applied, sources[0])
        for count, source in enumerate(sources[1:], 2):
            replay, staging, share = self._blend or self._make_blend()
            self._load(staging, source)
            self._device.write(share, np.array([1 / count], "<f4"))
            replay.run()
        self._engine.launch(bound)

    def _check_equal_among_ranks(self, sources: Sequence[Mapping[str, Memory | np.ndarray]]) -> None:
        """Those on the device came from the ranks' exchange. The user's own would part the models unseen."""
        ranks = self._engine.state.ranks
        if ranks.size == 1:
            return
        arrays = (x.view("<f4") for source in sources for x in source.values() if isinstance(x, np.ndarray))
        own = [float(part.sum(dtype="float64")) for x in arrays for part in (np.abs(x), np.maximum(x, 0))]
        first, *others = ranks.collect("starting an update", own)
        # Other kinds of device may differ in the last bits.
        if not all(len(x) == len(first) and np.allclose(x, first, 1e-4, 0, equal_nan=True) for x in others):
            raise InputError(
                "the ranks' gradients differ, so their models would part: "
                "give optimizer_step the same on every rank, such as those of train_step"
            )

    def _checked(self, gradients: Any) -> Mapping[str, Memory | np.ndarray]:
        if not isinstance(gradients, Mapping):
            raise InputError(
                f"gradients come from train_step, or as a dict, but got {type(gradients).__name__}"
            )
        for name in gradients:
            check_name(name, self._types, "trained parameter")
        if missing := [name for name in self._types if name not in gradients]:
            raise InputError(f"the gradients lack {listed(missing)}")
        if isinstance(gradients, Gradients) and (gradients._device, gradients._types) == (
            self._device,
            self._types,
        ):
            return gradients._memory
        return {
            name: stored(gradients[name], type, f"the gradient of {name!r}").reshape(-1)
            for name, type in self._types.items()
        }

    def _load(self, targets: Mapping[str, Memory], sources: Mapping[str, Memory | np.ndarray]) -> None:
        for name, source in sources.items():
            if isinstance(source, Memory):
                self._device.copy(targets[name], source)
            else:
                self._device.write(targets[name], source)

    def _make_blend(self) -> tuple[Replay, dict[str, Memory], Memory]:
        plan = self._engine.compiler.helper("blend", {"gradients": self._types}, self._blend_module)
        staging, share = self._engine.state.allocate_gradients(), self._device.allocate(4)
        memory = {slots.gradient(name): each for name, each in self._engine.applied.items()}
        memory |= {slots.input(name): each for name, each in staging.items()} | {_SHARE: share}
        self._blend = Replay(self._device, bind(self._device, plan, memory)), staging, share
        return self._blend

    def _blend_module(self) -> Any:
        """Takes one more set into a running mean."""
        from ...ir.program import Builder

        b = Builder()
        share, results = b.slot(_SHARE, TensorType(())), {}
        for name, type in self._types.items():
            slot = slots.gradient(name)
            results[slot] = (1 - share) * b.slot(slot, type) + share * b.slot(slots.input(name), type)
        return b.finish(results)
