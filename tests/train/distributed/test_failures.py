"""One fit is cut short in one way after another, and each launch resumes the one before."""

import json
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from gradkiln.train.checkpoint import contents

from programs import rank_failures as script
from programs import rank_interrupts
from programs.rank_runs import BATCH
from support import nccl
from support.launch import command, launch


def latest(folder):
    path = max((folder / "checkpoints").glob("step-*"))
    return int(re.findall(r"\d+", path.name)[0])


def interrupted(arguments):
    whole = command(script.__file__, *arguments)
    with subprocess.Popen(whole, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout.readline() == "waiting\n"
            launcher.send_signal(signal.SIGINT)
            out, err = launcher.communicate()
        finally:
            launcher.terminate()
    return subprocess.CompletedProcess(whole, launcher.returncode, out, err)


@pytest.fixture(scope="module", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """A job that is killed cannot remove the folder of its plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("failures")


@pytest.fixture(scope="module")
def runs(root, need):
    need("cpu")
    folder, cache, found = root / "fit", root / "plans", {}
    for event, rank, step in [
        ("kill", 1, 8),
        ("raise", 0, 7),
        ("exit", 1, 6),
        ("terminate", 1, 9),
        ("await", 0, 3),
    ]:
        arguments = folder, cache, event, rank, step
        done = interrupted(arguments) if event == "await" else launch(script.__file__, *arguments)
        assert (folder / "checkpoints").exists(), done.stderr
        found[event] = done, latest(folder)
    shutil.copytree(folder, root / "halfway")
    # From a plain `python`, with no launcher.
    finished = launch(script.__file__, folder, cache, "kill", 2, 1, ranks=1)
    return SimpleNamespace(root=root, found=found, finished=finished)


@pytest.fixture(scope="module")
def unbroken(runs):
    return script.fit(runs.root / "unbroken", runs.root / "alone", 2 * BATCH)


@pytest.mark.parametrize(
    ("event", "saved", "message"),
    [
        ("kill", 5, ""),
        ("raise", 10, "ValueError: a fault in a callback"),
        ("exit", 15, "but rank 1 is at the end of its program"),
        # These are saved at the step after the signal's.
        ("terminate", 25, "interrupted, and saved after 25 steps"),
        ("await", 29, "interrupted, and saved after 29 steps"),
    ],
)
def test_the_job_ends_and_leaves_a_checkpoint(runs, event, saved, message):
    done, step = runs.found[event]
    assert done.returncode not in (0, 124, 137), "124 and 137 are the time limit's"
    assert step == saved and message in done.stderr


def test_a_plain_script_finishes_the_fit_on_two_devices_as_one_process_would_have(runs, unbroken):
    assert runs.finished.returncode == 0, runs.finished.stderr
    assert runs.finished.stdout.count("Trained 4 epochs, 84 steps") == 1
    for name, array in load_file(runs.root / "fit" / "model.safetensors").items():
        np.testing.assert_allclose(array, unbroken.model()[name], atol=1e-5)
    history = contents.read(max((runs.root / "fit" / "checkpoints").glob("step-*"))).header.fit["history"]
    for record, expected in zip(history, unbroken.history(), strict=True):
        assert record["train"] == pytest.approx(expected.train, abs=1e-5)


def test_one_process_resumes_the_sharded_checkpoint_of_two_in_the_middle_of_an_epoch(
    runs, unbroken, tmp_path
):
    same = script.fit(
        shutil.copytree(runs.root / "halfway", tmp_path / "same"), runs.root / "alone", 2 * BATCH
    )
    for name, array in same.model().items():
        np.testing.assert_allclose(array, unbroken.model()[name], atol=1e-5)
    smaller = script.fit(
        shutil.copytree(runs.root / "halfway", tmp_path / "smaller"), runs.root / "alone", BATCH
    )
    assert [record.train["rows"] for record in smaller.history()] == [script.SAMPLES] * script.EPOCHS
    assert [record.step for record in smaller.history()] == [21, 29 + 25, 54 + 41, 95 + 41]


def test_ctrl_c_on_any_rank_stops_all_at_one_saved_step_and_loses_nothing(need, tmp_path):
    need("cpu")
    done = launch(rank_interrupts.__file__, tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["stops"] == [f"step-{step:09}.safetensors" for step in (3, 5, 10, 10)]
    assert first == second and first["cut"] == first["whole"]


def test_a_rank_that_ends_before_it_builds_anything_ends_the_job(runs, tmp_path):
    done = launch(script.__file__, tmp_path, runs.root / "plans", "exit", 1, 0)
    assert done.returncode not in (0, 124, 137)
    assert "rank 0 is building a Session, but rank 1 is at the end" in done.stderr


@pytest.mark.parametrize(
    ("device", "event", "message"),
    [
        ("cpu", "network", "ending the job: rank 1: NCCL failed: remote process exited"),
        ("cpu", "raise", "rank 1 has failed in a step"),
        ("cuda:0", "raise", "rank 1 has failed in a step"),
        ("cuda:0", "kill", ""),
    ],
)
def test_the_job_ends_while_a_rank_waits_inside_nccl(need, root, tmp_path, device, event, message):
    """The script catches what is raised, and would end as if all were well."""
    need("cpu") if device == "cpu" else nccl.needed(need)
    done = launch(script.__file__, tmp_path, root / f"plans{device.removeprefix('cpu')}", event, 1, 8, device)
    assert done.returncode not in (0, 124) and message in done.stderr
    assert latest(tmp_path) == 5
