import pytest

from support.own_loops import counted_traces


@pytest.fixture
def traces(monkeypatch):
    return counted_traces(monkeypatch)
