import pytest

from gradkiln.backends.devices import open_device
from gradkiln.frontend.analysis.graph_digest import fingerprint


@pytest.fixture
def cached(plan_folder):
    """A Learner's keywords, with one cache file for each graph and device so that tests share plans."""

    def keywords(graph, device, *variant):
        name = hash((device, open_device(device).spec, *variant, *fingerprint(graph).values()))
        return {"device": device, "cache": plan_folder / f"learner{name}.plans"}

    return keywords


@pytest.fixture
def no_picture(monkeypatch):
    """It takes longer to draw than these models take to train."""
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)
