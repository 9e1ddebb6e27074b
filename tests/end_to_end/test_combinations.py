import pytest

import gradkiln as gk

from support.combinations.comparison import mismatches
from support.combinations.draws import FEATURES, Draw, all_pairs, pairs_of

PLAIN = {name: values[0] for name, values in FEATURES.items()}
# Nearly all the time goes into compiling, so each has few layers.
CASES = {
    "adapters": {"precision": "bf16", "sizes": "bounds", "storage": "int8", "lora": True, "large": True}
    | {"optimizer": "adamw", "accumulation": 2, "resume": "unfrozen", "export": "module"},
    "layers": {"loop": "recurrence", "experts": True, "recompute": 1, "optimizer": "lion", "clip": 0.1},
    "ranks": {"ranks": "sharded", "storage": "nf4", "optimizer": "momentum", "resume": "whole"},
    "imported": {"source": "from_torch", "dropout": "hidden", "recompute": 1, "attention": True}
    | {"lora": True, "storage": "nf4", "resume": "unfrozen"},
    "compiled": {"source": "compile", "dropout": "shown", "batch_norm": True, "storage": "bf16"}
    | {"optimizer": "adamw", "accumulation": 2, "clip": 0.1, "resume": "whole"},
    "back end": {"source": "back_end", "dropout": "shown", "recompute": 1, "precision": "bf16", "lora": True},
}


@pytest.mark.parametrize("name", CASES)
def test_features_work_together(any_device, name):
    device = "cpu" if name in ("ranks", "back end") else any_device
    assert mismatches(Draw(1, device, **PLAIN | CASES[name])) == []


def test_a_long_run_covers_every_pair():
    devices = ["cpu", "vulkan"]
    covered = set().union(*(pairs_of(Draw(seed, devices[seed % 2]).features) for seed in range(500)))
    assert covered == all_pairs(devices)


def test_a_rate_that_is_off_by_a_hundredth_is_noticed(any_device, monkeypatch):
    step = gk.Session.step

    def hasty(session, batch):
        session.set_lr_multiplier("mlp.down", 1.01)
        step(session, batch)

    monkeypatch.setattr(gk.Session, "step", hasty)
    found = mismatches(Draw(1, any_device, **PLAIN | {"optimizer": "adamw"}))
    assert found and all("the change of mlp.down" in line for line in found)
