import json
import zipfile

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli import main
from gradkiln.deploy.generate.base import last_text
from gradkiln.deploy.module.archive import read_module

from support.generation import KEPT_GENERATOR, assert_greedy, translator
from support.modules import KEPT, in_smallest_environment, manifest_of, rewritten, runs_kept

PROMPT, SOURCES = [2, 0, 5, 1, 1, 3, 4], np.array([[4, 9, 0, 3, 3], [10, 6, 5, 1, 8]])


def test_a_loaded_generator_is_the_same_with_one_copy_of_each_weight(device, tmp_path):
    g, path, inputs = translator(), tmp_path / "model.gkm", {"input_ids": SOURCES}
    g.freeze("table", "int8")
    with gk.Generator(g, capacity=12, batch=2, device=device, precision="bf16") as generator:
        with pytest.raises(gk.InputError, match=r"pass bounds=\{'source': N\}"):
            gk.export(generator, path)
        gk.export(generator, path, bounds={"source": 7})
        expected, scores = (
            generator.generate([PROMPT, PROMPT[:6]], 5, inputs=inputs),
            last_text(generator).scores(),
        )
    with gk.load_generator(path, device) as loaded:
        assert loaded.generate([PROMPT, PROMPT[:6]], 5, inputs=inputs) == expected
        np.testing.assert_allclose(last_text(loaded).scores(), scores, atol=1e-3)
        with pytest.raises(gk.InputError, match="'source' is 8, which is past its bound of 7"):
            loaded.generate([1], 1, inputs={"input_ids": [[1] * 8]})
    with pytest.raises(gk.InputError, match="closed"):
        loaded.generate([1], 1)
    contents, _ = read_module(path)
    assert [(each.name, each.storage) for each in contents.weights] == [
        ("table", "int8"),
        ("bias", None),
        ("head", None),
    ]
    assert contents.folded == (2 * 8 * 11,)
    assert sum(name.startswith("weights/") for name in zipfile.ZipFile(path).namelist()) == 3


@runs_kept
def test_a_stored_one_runs_with_no_compiler():
    code = f"""
import gradkiln as gk
generator = gk.load_generator(sys.argv[1])
print(list(generator.stream({PROMPT}, 5, inputs={{"input_ids": {SOURCES[:1].tolist()}}})))
"""
    text = json.loads(in_smallest_environment("cpu", code, KEPT_GENERATOR))
    assert_greedy(translator(), PROMPT, text, 5, {"input_ids": SOURCES[:1]})


def test_the_wrong_kind_of_file_and_a_damaged_one_are_named(tmp_path, capsys):
    with pytest.raises(gk.InputError, match="holds a Generator"):
        gk.load(KEPT_GENERATOR)
    with pytest.raises(gk.InputError, match="holds no Generator"):
        gk.load_generator(KEPT)
    assert main(["run", str(KEPT_GENERATOR), "--describe"]) == 0
    assert "generator's capacity: 12" in capsys.readouterr().out
    for field, value in (("capacity", 13), ("vocabulary", 99), ("stages", []), ("state", []), ("rows", [])):
        manifest = manifest_of(KEPT_GENERATOR)
        manifest["generation"][0][field] = value
        with pytest.raises(gk.DataError, match="damaged"):
            gk.load_generator(rewritten(KEPT_GENERATOR, tmp_path / "damaged.gkm", manifest))
