"""`gk.tune` on a step of `gk.compile`. The search itself is that of a Graph."""

import pytest

import gradkiln as gk
from gradkiln.tools.tune import driver
from gradkiln.train.build import compiler
from gradkiln.train.build.variants import apply_variant

torch = pytest.importorskip("torch")

from support.own_loop_scripts import batch, mse
from support.own_loops import EagerStep, assert_same_script, snapshot


def test_a_step_goes_on_with_what_was_found_for_it(tmp_path, monkeypatch):
    def find_a_variant(tuner, step):
        tuner._records.append([("step", {"step": step, "run": "1", "variant": "no join", "compared": []})])

    used = []
    monkeypatch.setattr(driver.Tuner, "_tune", find_a_variant)
    monkeypatch.setattr(
        compiler, "apply_variant", lambda *given: (used.append(given[0]), apply_variant(*given))
    )

    def script(make_step):
        model = torch.nn.Linear(5, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        step = make_step(model, optimizer, mse, accumulate=2)
        for call in range(6):
            yield step(*batch(3 + call))
            if call == 2 and not isinstance(step, EagerStep):
                with pytest.raises(gk.InputError, match="takes no precision="):
                    gk.tune(step, precision="bf16")
                assert "no join" not in used
                gk.tune(step, budget="1h", tuning=tmp_path / "records.jsonl")
        yield snapshot(model, optimizer)

    rows = {0: "batch"}
    assert_same_script(script, "cpu", named_sizes={"x": rows, "y": rows}, bounds={"batch": 8})
    assert used[-1] == "no join"


def test_there_must_be_a_plan_to_tune():
    model = torch.nn.Linear(5, 3)
    with pytest.raises(gk.InputError, match="no plan to tune before the first step"):
        gk.tune(gk.compile(model, torch.optim.SGD(model.parameters()), mse, device="cpu"))
    with pytest.raises(gk.InputError, match=r"a Graph or a step of gk\.compile, but got Linear"):
        gk.tune(model)
