"""A build leaves Python's cycle collector as it found it."""

import gc

from gradkiln.ir.support.collector import collector_paused


def test_it_runs_again_though_one_threads_pause_ends_as_anothers_begins(monkeypatch):
    isenabled, first = gc.isenabled, collector_paused()
    first.__enter__()

    def then_the_first_ends():
        found = isenabled()
        first.__exit__(None, None, None)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", then_the_first_ends)
        with collector_paused():
            pass
    enabled = gc.isenabled()
    gc.enable()
    assert enabled
