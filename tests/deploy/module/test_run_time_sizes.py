import copy
import math
import random

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli import main
from gradkiln.deploy.module import archive
from gradkiln.deploy.module.archive import read_module
from gradkiln.deploy.module.formulas import formula_of, value_of
from gradkiln.deploy.module.routes import find_route
from gradkiln.frontend.sizes import named, resolve, smaller

from support.modules import (
    KEPT_BOUNDED,
    bounded_inputs,
    check_bounded,
    in_smallest_environment,
    manifest_of,
    rewritten,
    runs_kept,
)

RUN = """
import numpy as np, gradkiln as gk
np.savez(sys.argv[3], *gk.load(sys.argv[1]).run(dict(np.load(sys.argv[2]))))
"""


@runs_kept
def test_the_third_format_runs_without_the_compiler(tmp_path):
    inputs = bounded_inputs(5, 9)
    np.savez(tmp_path / "in.npz", **inputs)
    in_smallest_environment("cpu", RUN, KEPT_BOUNDED, tmp_path / "in.npz", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        check_bounded(list(outputs.values()), inputs)


def test_the_third_format_is_written_field_for_field(tmp_path):
    archive.write_module(tmp_path / "m", *read_module(KEPT_BOUNDED))
    kept, written = manifest_of(KEPT_BOUNDED), manifest_of(tmp_path / "m")
    kept["weights"] = [{"storage": None} | weight for weight in kept["weights"]]
    assert kept["version"] == 3
    assert written == {"generation": []} | kept | {"written_by": written["written_by"]}


@runs_kept
def test_every_size_is_served_also_from_a_flat_array():
    module = gk.load(KEPT_BOUNDED)
    for seq in range(6, 0, -1):
        for rows in 1, 3, 4, 9:
            inputs = bounded_inputs(seq, rows)
            check_bounded(module.run(inputs), inputs)
            check_bounded(module.run(inputs | {"x": inputs["x"].reshape(-1)}), inputs)


def test_the_smallest_plan_that_holds_the_sizes_runs():
    contents, _ = read_module(KEPT_BOUNDED)
    for seq, bound in (1, 3), (3, 3), (4, 8):
        pieces = find_route(contents, [(seq, 9, 2), (9,)]).pieces
        found = [(contents.variants[run.number].sizes, count) for run, count in pieces]
        assert found == [({"seq": bound, "batch": 4}, 2), ({"seq": bound, "batch": 1}, 1)]


@runs_kept
@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        ((9, 1, 2), [0], "the size 'seq' is 9, which is past its bound of 8"),
        ((7, 1, 2), [0], r"cannot take seq=7: slice at modules.py:\d+ needs seq to be at most 6"),
        ((0, 1, 2), [0], r"but got \[0, 1, 2\], \[1\]. It was built for seq<=3; seq<=8$"),
        ((2, 1, 3), [0], "but got"),
        ((5,), [0], "but got"),
        ((2, 1, 2), [2], "input 'ids': class 2 is out of range: it must be from 0 to 1"),
    ],
)
def test_what_is_not_served_is_refused_by_name(x, ids, message):
    with pytest.raises(gk.InputError, match=message):
        gk.load(KEPT_BOUNDED).run({"x": np.ones(x), "ids": ids})


def test_the_description_has_the_bounds_and_conditions(capsys):
    assert main(["run", str(KEPT_BOUNDED), "--describe"]) == 0
    assert "seq: up to 3, up to 8\nbatch: any; built for 1, 4\ncondition: " in capsys.readouterr().out


def test_a_formula_gives_what_its_size_does():
    a, b = named("a"), named("b")
    for size in a, 5, 3 * a * b - 2, (a - 7) // 2, 9 // (b - 6), smaller(a, 2 * b - 3) * a, -a % 4:
        for values in (1, 1), (2, 9), (8, 3):
            assert value_of(formula_of(size, "ab"), values) == resolve(
                size, dict(zip("ab", values, strict=True))
            )
    assert value_of(formula_of(9 // (b - 6), "ab"), (1, 6)) is None
    assert value_of(formula_of(a * a * a, "ab"), (2**21, 1)) is None


@pytest.mark.parametrize(
    "change",
    [
        {"names": ["batch"]},
        {"names": ["seq", "seq"]},
        {"names": ["other"]},
        {"names": []},
        {"outputs": [[[1]]]},
        {"id_limits": []},
        *({"conditions": [{"margin": m, "need": ""}]} for m in ([], ["+"], [1, 1], ["$1"], [2**63], ["**"])),
        {"conditions": [{"margin": [1] * 65 + ["+"] * 64, "need": ""}]},
    ],
)
def test_malformed_run_time_sizes_are_refused(tmp_path, change):
    manifest = manifest_of(KEPT_BOUNDED)
    manifest["variants"][0]["run_time"][0] |= change
    with pytest.raises(gk.DataError, match="damaged"):
        read_module(rewritten(KEPT_BOUNDED, tmp_path / "m", manifest))


def test_no_formula_gives_a_shape_outside_its_memory(tmp_path):
    original, draw, refused = manifest_of(KEPT_BOUNDED), random.Random(0), 0
    for _ in range(100):
        manifest = copy.deepcopy(original)
        shape = draw.choice(draw.choice(manifest["variants"])["run_time"][0]["outputs"])
        draw.choice(shape).extend(
            [draw.choice([0, -1, 2, 2**62, "$0"]), draw.choice(["+", "*", "//", "min"])]
        )
        contents, _ = read_module(rewritten(KEPT_BOUNDED, tmp_path / "m", manifest))
        for seq in 2, 6:
            try:
                route = find_route(contents, [(seq, 5, 2), (5,)])
            except gk.InputError:
                refused += 1
                continue
            for run, _ in route.pieces:
                rooms = contents.variants[run.number].outputs
                for got, room, whole in zip(run.outputs, rooms, route.outputs, strict=True):
                    assert 0 < math.prod(got) <= math.prod(room)
                    assert math.prod(got) * 5 == math.prod(whole) * run.rows
    assert refused
