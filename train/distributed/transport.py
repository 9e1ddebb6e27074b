"""What carries the ranks' exchanges: NCCL where each has a CUDA card to itself, or else the host."""

import functools
import os
from collections.abc import Callable, Sequence

from ...backends.cuda.runtime import nccl
from ...backends.runtime import Device, Exchanger, QueuedStep, Region
from ...ir.support.errors import DeviceError, InputError
from .ranks import Ranks
from .turns import Turns

SWITCH = "GRADKILN_NCCL"

_CHOOSING = "choosing how to exchange gradients"


def choose_exchanger(ranks: Ranks, device: Device, names: Sequence[str]) -> tuple[Exchanger | None, str]:
    """The same choice on every rank, and its description. `names` are the ranks' devices."""
    direct = f"over {ranks.carrier}"
    through_host = f"{direct}, through the host's memory"
    if not all(name.startswith("cuda") for name in names):
        return ranks.exchanger, direct if set(names) == {"cpu"} else through_host
    own = os.environ.get(SWITCH, "").strip().lower(), nccl.card_of(device)
    switches, cards = zip(*ranks.collect(_CHOOSING, own), strict=True)
    if wrong := set(switches) - {"", "off"}:
        raise InputError(f"{SWITCH} can only be 'off', but is {min(wrong)!r}")
    if any(switches):
        return ranks.exchanger, f"{through_host}, since {SWITCH} is off"
    if len(set(cards)) < len(cards):
        return ranks.exchanger, f"{through_host}, since some share a card"
    return _connect(ranks, device, cards), f"over NCCL {nccl.version()}"


@functools.cache
def _connect(ranks: Ranks, device: Device, cards: tuple[str, ...]) -> Exchanger:
    """Sessions on the same `cards` share it."""
    remedy = f"To go through {ranks.carrier} and the host's memory instead, set {SWITCH}=off"
    try:
        own = {"version": nccl.version(), "id": nccl.unique_id().hex() if ranks.leads else ""}
    except DeviceError as error:
        own = {"problem": f"on rank {ranks.rank}, {error}. {remedy}"}
    answers = ranks.collect(_CHOOSING, own)
    if problems := [each["problem"] for each in answers if "problem" in each]:
        raise DeviceError(problems[0])
    ranks.agree(_CHOOSING, lambda: {"NCCL's version": own["version"]})
    try:
        with ranks.committed("to start NCCL"):
            communicator = nccl.Communicator(device, bytes.fromhex(answers[0]["id"]), ranks.rank, ranks.size)
    except DeviceError as error:
        raise DeviceError(f"{error}. {remedy}") from None
    ranks.watch(communicator.check, device.wait)
    turns = Turns(ranks)

    def exchanger(
        _: Device, collective: str, sent: Sequence[Region], received: Sequence[Region]
    ) -> Callable[[], None]:
        return QueuedStep(functools.partial(communicator.queue, collective, sent, received), turns)

    return exchanger
