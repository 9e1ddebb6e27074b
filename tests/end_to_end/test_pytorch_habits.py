"""What someone who comes from PyTorch is likely to try first."""

import subprocess
import sys

import pytest

import gradkiln as gk

from support.train import regression


def test_pytorchs_objects_are_refused_with_what_to_use(build, any_device, tmp_path):
    torch = pytest.importorskip("torch")
    session = build(regression(), any_device)
    dataset = torch.utils.data.TensorDataset(torch.ones(8, 5), torch.ones(8, 3))
    with pytest.raises(gk.InputError, match=r"but got Linear; gk\.from_torch makes one"):
        gk.build_session(torch.nn.Linear(5, 3))
    with pytest.raises(gk.InputError, match=r"needs a gk\.DataLoader, but got DataLoader from torch"):
        gk.Trainer(session).train(torch.utils.data.DataLoader(dataset), 1)
    with pytest.raises(gk.InputError, match=r"TensorDataset from torch; DataLoader\.from_dataset"):
        gk.DataLoader(dataset, batch_size=4)
    torch.save({"w": torch.ones(5, 3)}, tmp_path / "model.pt")
    with pytest.raises(gk.DataError, match=r"a zip archive, as torch\.save writes"):
        session.load_checkpoint(tmp_path / "model.pt")


LOGGING = """
import logging, sys
logging.basicConfig(level=logging.INFO)
logging.getLogger("egglog").setLevel(sys.argv[1])
from gradkiln.passes.egraph.engine import EGraph
EGraph([], {}).run("(run)")
"""


@pytest.mark.parametrize(("level", "speaks"), [("NOTSET", False), ("INFO", True)])
def test_logging_at_info_leaves_out_egglog_unless_it_is_asked_for(level, speaks):
    done = subprocess.run([sys.executable, "-c", LOGGING, level], check=True, capture_output=True, text=True)
    assert ("egglog" in done.stderr) == speaks
