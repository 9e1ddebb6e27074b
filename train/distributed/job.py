"""Whether this process is one of several ranks, which the launcher's environment says."""

import contextlib
import functools
import os
import stat

from ...ir.support.errors import DeviceError, GradkilnError, InputError
from .ranks import ALONE, Ranks

SWITCH = "GRADKILN_RANKS"
INSTALL = "pip install mpi4py mpich"

# How many processes were started: by MPICH's or Intel's mpiexec, by Open MPI's, and by srun.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# With none of these, no MPI library can find the other processes.
_WIRING = ("PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE")


def _is_off() -> bool:
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch not in ("", "off"):
        raise InputError(f"{SWITCH} can only be 'off', but is {switch!r}")
    return bool(switch)


def launched() -> int:
    """How many ranks the launcher started. It is 1 with no launcher."""
    if _is_off():
        return 1
    # `srun --pty` gives the terminal to one task, whose shell starts programs that the others never run.
    names = _SIZES[:-1] if "SLURM_PTY_PORT" in os.environ else _SIZES
    return max(next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 1), 1)


def _is_cut_off() -> bool:
    """Whether this process has the launcher's variables but not its socket. MPI would end it on the spot."""
    descriptor = os.environ.get("PMI_FD", "")
    try:
        return descriptor.isdecimal() and not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except (OSError, OverflowError):
        return True


@functools.cache
def current() -> Ranks:
    """The first call waits for the other ranks."""
    size = launched()
    if size == 1:
        return ALONE
    apart = f"To run them independently, set {SWITCH}=off"
    if _is_cut_off():
        raise DeviceError(
            f"{size} ranks were launched, but the program that started this one did not pass on its "
            f"connection to the launcher: let the launcher start python itself. {apart}"
        )
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(
            f"{size} ranks were launched, but MPI cannot be loaded ({reason}): {INSTALL}. {apart}"
        ) from None
    if MPI.COMM_WORLD.size != size:
        raise DeviceError(
            f"{size} ranks were launched, but MPI sees {MPI.COMM_WORLD.size}: use the mpiexec of the MPI "
            f"library that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix. {apart}"
        )
    from .mpi import MpiRanks

    # What this process starts inherits the launcher's variables, but is no rank.
    os.environ[SWITCH] = "off"
    os.register_at_fork(after_in_child=current.cache_clear)
    return MpiRanks()


def for_pytorch() -> Ranks:
    """The ranks of a PyTorch script: those of its process group, if it has one."""
    import torch.distributed as dist

    # Joining MPI turns the switch off, for the processes that a rank starts.
    if _is_off() and joined().size == 1:
        return ALONE
    if dist.is_available() and dist.is_initialized():
        from .process_group import ranks_of

        return ranks_of(dist.group.WORLD) if dist.get_world_size() > 1 else ALONE
    if (size := os.environ.get("WORLD_SIZE", "")).isdecimal() and int(size) > joined().size:
        raise InputError(
            f"{size} ranks were launched, and would each train a model of their own: call "
            f"torch.distributed.init_process_group() first. To run them independently, set {SWITCH}=off"
        )
    return current()


def joined() -> Ranks:
    """For what needs no other rank, and so is no reason to start MPI or to miss it."""
    return current() if current.cache_info().currsize else ALONE


# On import, because a rank that ends before it has joined leaves the others waiting for ever.
# An error comes again from the first call that needs the ranks.
if any(name in os.environ for name in _WIRING):
    with contextlib.suppress(GradkilnError):
        current()
