"""What needs no second process."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import gradkiln as gk
from gradkiln.backends import devices
from gradkiln.backends.runtime import DeviceInfo
from gradkiln.train.distributed import job, placement

from programs.rank_runs import model


def test_a_process_that_is_alone_never_imports_mpi(any_device):
    program = (
        "import sys, gradkiln as gk\n"
        "g = gk.Graph(); g.set_outputs([g.sum(g.input('x', ['n']) * g.parameter('w', [1], init=1.0))])\n"
        f"assert not gk.Learner(g, gk.Optimizer.sgd(0.1), device={any_device!r}).grad_sharded()\n"
        "assert len(gk.DataLoader([1, 2, 3], batch_size=1)) == 3 and 'mpi4py' not in sys.modules\n"
    )
    # The variables of a Slurm batch script, which is one process, and those of a launch of one.
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"SLURM_NTASKS": "4", "PMI_SIZE": "1"}, check=True
    )


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_missing_mpi_gets_the_install_command(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(gk.DeviceError, match=r"4 ranks were launched.*pip install mpi4py mpich"):
        job.current.__wrapped__()
    monkeypatch.setenv("GRADKILN_RANKS", "off")
    assert job.current.__wrapped__().size == 1
    monkeypatch.setenv("GRADKILN_RANKS", "2")
    with pytest.raises(gk.InputError, match="GRADKILN_RANKS can only be 'off'"):
        job.current.__wrapped__()


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, "4 batches"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "MPI cannot be loaded"),
        ({"PMI_SIZE": "2", "PMI_FD": "999"}, "did not pass on its connection to the launcher"),
    ],
    ids=["an interactive shell", "tasks without MPI", "a rank's child"],
)
def test_a_process_that_cannot_be_a_rank_still_builds_for_inference(any_device, variables, said):
    program = (
        "import sys; sys.modules['mpi4py'] = None\n"
        "import gradkiln as gk\n"
        "g = gk.Graph(); g.set_outputs([g.relu(g.input('x', ['n']))])\n"
        f"gk.build_inference_session(g, device={any_device!r})\n"
        "try: print(len(gk.DataLoader([1, 2, 3, 4], batch_size=1)), 'batches')\n"
        "except gk.DeviceError as error: print(error)\n"
    )
    assert said in subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | variables, text=True
    )


def test_ranks_that_mpi_cannot_connect_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setitem(
        sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    )
    with pytest.raises(gk.DeviceError, match=r"4 ranks were launched, but MPI sees 1.*--mpi=pmi2"):
        job.current.__wrapped__()


def test_several_devices_never_start_a_test_runner_again():
    with pytest.raises(gk.InputError, match="needs a script"):
        gk.LearnerBuilder().devices(["cpu", "cpu"]).build(model(), gk.Optimizer.sgd(0.1))


def test_a_program_that_was_started_again_and_is_still_alone_stops(monkeypatch):
    monkeypatch.setenv("GRADKILN_RELAUNCHED", "")
    with pytest.raises(gk.DeviceError, match="does not tell its processes their ranks"):
        gk.LearnerBuilder().devices(["cpu", "cpu"]).build(model(), gk.Optimizer.sgd(0.1))


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("auto", ["cuda:0", "cuda:1", "cuda:0"]),
        ("CUDA", ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", ["cuda:1"] * 3),
        ("vulkan", ["vulkan:0"] * 3),
        ("cpu", ["cpu"] * 3),
    ],
)
def test_gpus_are_dealt_by_local_rank(monkeypatch, asked, given):
    present = {
        "cuda": [DeviceInfo("cuda:0", "spec"), DeviceInfo("cuda:1", "spec")],
        "vulkan": [DeviceInfo("vulkan:0", "spec"), DeviceInfo("vulkan:1", "spec", software=True)],
    }
    monkeypatch.setattr(devices, "survey", present.__getitem__)
    assert [placement.device_for(SimpleNamespace(size=6, local_rank=n), asked) for n in range(3)] == given


@pytest.mark.parametrize(("other", "threads"), [(range(8), "4"), (range(8, 16), "8")])
def test_cores_are_split_only_among_ranks_that_share_them(monkeypatch, other, threads):
    monkeypatch.setenv("GRADKILN_THREADS", "")
    monkeypatch.setattr(placement, "usable_cores", lambda: list(range(8)))
    monkeypatch.setattr(placement.host, "thread_count", lambda: 8)
    placement.share_cores([range(8), other])
    assert os.environ["GRADKILN_THREADS"] == threads
