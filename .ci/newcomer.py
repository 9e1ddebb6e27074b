"""What an installed gradkiln must do outside its checkout, with no C compiler: train, cache, tune, export."""

import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import gradkiln as gk


def model() -> gk.Graph:
    g = gk.Graph()
    logits = gk.nn.Mlp(g, "mlp", [20, 64, 2], "relu")(g.input("x", [64, 20]))
    loss = g.cross_entropy_loss(logits, g.input("labels", [64], dtype="int32"))
    g.set_outputs({"loss": loss, "logits": logits})
    return g


def command(*arguments: str) -> dict:
    done = subprocess.run(["gradkiln", *arguments, "--json"], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def check_files() -> None:
    """All the source and its data are installed, and nothing else of the repository."""
    wanted = {f"gradkiln/{name}" for name in Path("shipped.txt").read_text().split()}
    listed = (file for file in importlib.metadata.files("gradkiln") if file.suffix != ".pyc")
    installed = {str(file) for file in listed if not file.parts[0].endswith((".dist-info", ".."))}
    assert installed == wanted, f"missing: {wanted - installed}, needless: {installed - wanted}"


def main() -> None:
    assert "site-packages" in gk.__file__ and not any(map(shutil.which, ["cc", "gcc", "clang"]))
    assert not importlib.util.find_spec("torch")
    check_files()
    points = np.random.default_rng(0).normal(size=(4096, 20))
    classes = (points[:, 0] * points[:, 1] > 0).astype(int)
    options = {"device": "cpu", "optimizer": gk.Optimizer.adam(3e-3), "tuning": False}

    session = gk.build_session_cached(model(), "plans", **options)
    history = gk.Trainer(session).train(gk.DataLoader(points, classes, batch_size=64), 10)
    assert history.final_loss() < 0.2, history.final_loss()
    assert gk.build_session_cached(model(), "plans", **options).from_cache

    gk.export(session, "model.gkm", outputs=["logits"])
    np.save("points.npy", points)
    command("run", "model.gkm", "points.npy", "-o", "scores.npy")
    assert np.mean(np.load("scores.npy").argmax(axis=1) == classes) > 0.95

    report = command(
        "tune", "train.py:model", "--device", "cpu", "--budget", "60s", "--tuning", "records.jsonl"
    )
    assert report["trials"] and not report["failures"], report
    gk.build_session(model(), device="cpu", tuning="records.jsonl").close()
    print(f"Python {sys.version.split()[0]}: trained, cached, exported and tuned ({report['trials']} trials)")


if __name__ == "__main__":
    main()
