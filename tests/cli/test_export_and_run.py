import json

import numpy as np
import pytest

from gradkiln.cli import main

from support.modules import KEPT, in_smallest_environment, kept_inputs, kept_outputs, runs_kept

MODEL = """
import gradkiln as gk
def build():
    g = gk.Graph()
    y = g.input("a=b", ["batch", 2]) * g.parameter("w", [2])
    g.set_outputs({"loss": g.mean_all(y), "file": y})
    return g
"""


def test_the_mnist_module_is_small_and_runs_without_the_compiler(need, tmp_path, capsys):
    assert main(["export", "mnist", "--target", need("cpu"), "-o", str(tmp_path / "m.gkm")]) == 0
    printed = capsys.readouterr()
    assert "batch: any; built for 32" in printed.out and "initial values" in printed.err
    assert (tmp_path / "m.gkm").stat().st_size - 4 * (785 * 128 + 129 * 10) < 10**6
    np.save(tmp_path / "x.npy", np.ones((3, 784)))
    command = "from gradkiln.cli import main; sys.exit(main())"
    found = in_smallest_environment("cpu", command, "run", tmp_path / "m.gkm", tmp_path / "x.npy", "--json")
    (output,) = json.loads(found)["outputs"]
    assert np.shape(output["values"]) == (3, 10) and np.any(output["values"])


def test_exporting_without_the_compiler_says_so(need, tmp_path):
    command = "from gradkiln.cli import main; sys.stderr = sys.stdout; main()"
    said = in_smallest_environment(
        need("cpu"), command, "export", "mnist", "--target=cpu", "-o", tmp_path / "m"
    )
    assert "exporting needs the compiler" in said


def test_a_users_model_goes_out_with_its_weights(any_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    export = f"export model.py:build --target {any_device} -o m.gkm --outputs file --size batch=2,3".split()
    np.savez("wrong.npz", w=np.ones(3), v=[1])
    np.savez("w.npz", w=[2, np.inf])
    for more, message in [
        ([], "no value for the parameter 'w': give --weights"),
        (["--weights", "wrong.npz"], "not in the model: 'v'; 'w' needs shape [2]"),
        (["--weights", "absent"], "no file at absent"),
        (["--size", "batch=x"], "--size takes"),
        (["--bounds", "batch"], "--bounds takes"),
        (["--bounds", "seq=4"], "unknown size"),
        (["--weights", "w.npz", "-o", "./w.npz"], "would replace w.npz"),
        (["--weights", "w.npz", "-o", "model.py"], "would replace model.py"),
    ]:
        assert main(export + more) == 1
        assert message in capsys.readouterr().err
    assert main([*export, "--weights", "w.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sizes"] == [{"batch": 2}, {"batch": 3}]
    np.save("x.npy", [[1, 2]])
    assert main(["run", "m.gkm", "a=b=x.npy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["values"] == [[2, None]]
    np.savez("v.npz", w=[3, 4])
    assert main(["run", "m.gkm", "x.npy", "--weights", "v.npz", "-o", "y.npz"]) == 0
    with np.load("y.npz") as saved:
        assert saved["file"].tolist() == [[3, 8]]


def test_a_size_whose_rows_interact_takes_a_bound(any_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    np.savez("w.npz", w=[2, 4])
    np.save("x.npy", [[1, 2], [3, 4], [5, 6]])
    export = f"export model.py:build --target {any_device} -o m.gkm --weights w.npz --bounds batch=5 --json"
    assert main(export.split()) == 0
    described = json.loads(capsys.readouterr().out)
    assert (described["sizes"], described["bounded"]) == ([{"batch": 5}], [["batch"]])
    assert main(["run", "m.gkm", "x.npy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["values"] == pytest.approx(11)


def test_describing_needs_no_device(capsys):
    assert main(["run", str(KEPT), "--describe"]) == 0
    assert "input ids: int32[batch]\noutput y: float32[batch, 5]" in capsys.readouterr().out


@runs_kept
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("x.npy", "say which input x.npy is"),
        ("all.npz x=x.npy", "given twice"),
        ("x=x.npy", "no value for the input 'ids'"),
        ("z=x.npy", "unknown input 'z'"),
        ("x=all.npz", "without x="),
        ("x=cut.npy", "damaged"),
        ("x=rows.csv", "not an .npy, .npz or safetensors file"),
        ("all.npz -o x.npy/y.npy", "cannot write"),
        ("all.npz -o y.safetensors", "saved as an .npz or an .npy"),
    ],
)
def test_run_refuses_bad_files(given, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    inputs = kept_inputs(3)
    np.savez("all.npz", **inputs)
    np.save("x.npy", inputs["x"])
    np.savetxt("rows.csv", inputs["x"])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-9])
    assert main(["run", str(KEPT), *given.split()]) == 1
    assert message in capsys.readouterr().err
    assert main(["run", str(KEPT), "-o", "y.npy", "all.npz"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), kept_outputs(inputs), atol=2e-5)
