"""Several devices from a plain `python train.py`: the process becomes an mpiexec of its own program."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from ...ir.support.checks import listed
from ...ir.support.errors import DeviceError, InputError
from . import job
from .terminal import RELAUNCHED


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


# The command line may name the program relative to it.
_STARTED_IN = _folder()


def own_device(names: Sequence[str]) -> str:
    """The device of this rank. Given several in a process that is alone, this call does not return."""
    if len(names) == 1:
        return names[0]
    ranks = job.current()
    if ranks.size == 1:
        if os.environ.get(job.SWITCH, "").strip():
            raise InputError(f"{job.SWITCH} is off, so this process cannot train on {listed(names)}")
        if RELAUNCHED in os.environ:
            raise DeviceError(
                f"the mpiexec that was found does not tell its processes their ranks: {job.INSTALL}"
            )
        _relaunch(len(names))
    if ranks.local_size != len(names):
        raise InputError(
            f"the devices are {listed(names)}, one for each rank on a machine, "
            f"but {ranks.local_size} ranks were launched on this one"
        )
    return names[ranks.local_rank]


def _relaunch(count: int) -> NoReturn:
    main = sys.modules["__main__"]
    is_program = os.path.exists(getattr(main, "__file__", "")) or sys.argv[:1] == ["-c"]
    if not is_program or sys.flags.interactive or {"ipykernel", "pytest"} & sys.modules.keys():
        raise InputError(
            f"training on {count} devices starts this program again for each, so it needs a script: "
            "not a prompt, a notebook or a test runner"
        )
    # The one beside this interpreter belongs to the MPI library that was installed with it.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    mpiexec = shutil.which("mpiexec", path=path)
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise DeviceError(f"training on {count} devices needs mpiexec and mpi4py: {job.INSTALL}")
    environment = os.environ | {RELAUNCHED: os.ttyname(2) if os.isatty(2) else ""}
    if os.isatty(1):
        environment["PYTHONUNBUFFERED"] = "1"
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    command = [os.path.abspath(mpiexec), "-n", str(count), sys.executable, *sys.orig_argv[1:]]
    try:
        os.chdir(_STARTED_IN or ".")
        os.execve(command[0], command, environment)
    except OSError as error:
        raise DeviceError(f"cannot start {mpiexec}: {error.strerror or error}") from None
