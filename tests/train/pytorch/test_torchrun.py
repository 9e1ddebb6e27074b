import os
import subprocess
import sys

import pytest

from support.paths import TESTS

pytest.importorskip("torch")


def test_two_ranks_give_the_weights_of_one_process(need):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, TESTS / "programs/torchrun_steps.py", need("cpu")]
    # The limit is only against a hang.
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "rank 0 agrees" in done.stdout and "rank 1 agrees" in done.stdout
