"""Starting ranks on this machine."""

import shutil
import subprocess
import sys
import sysconfig

import pytest


def command(script, *arguments, ranks=2):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if mpiexec is None:
        pytest.skip("there is no mpiexec")
    # Only against a hang. It passes each signal on once, and mpiexec ends its ranks when it is ended itself.
    limit = ["timeout", "--foreground", "-k", "10", "600"] if shutil.which("timeout") else []
    launcher = [mpiexec, "-n", str(ranks)] if ranks > 1 else []
    return [*limit, *launcher, sys.executable, script, *map(str, arguments)]


def launch(script, *arguments, ranks=2, **keywords):
    return subprocess.run(
        command(script, *arguments, ranks=ranks), capture_output=True, text=True, **keywords
    )
