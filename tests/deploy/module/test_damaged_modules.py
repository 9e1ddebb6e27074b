"""Seeded damage to what the third format adds: bounds, stored weights, generators and SPIR-V."""

import contextlib
import json

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.vulkan.shader import decode_shader
from gradkiln.cli import main
from gradkiln.deploy.generate.choices import chosen
from gradkiln.deploy.module.archive import read_module
from gradkiln.deploy.module.routes import find_route

from support.generation import KEPT_GENERATOR
from support.modules import KEPT_BOUNDED, manifest_of, rewritten
from support.mutations import COUNT, of_bytes, of_json, of_values, refusals
from support.stored_weights import KEPT_SPIRV, KEPT_STORED

# With the shapes of some inputs that each takes.
SAMPLES = {KEPT_BOUNDED: [(5, 3, 2), (3,)], KEPT_STORED: [(2, 70)], KEPT_GENERATOR: [(1, 5)]}
each_sample = pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)


@each_sample
def test_changed_bytes_are_refused_or_do_not_matter(path, tmp_path):
    contents, values = read_module(path)

    def read(data):
        (tmp_path / "m").write_bytes(data)
        found, found_values = read_module(tmp_path / "m")
        assert found == contents and all(map(np.array_equal, found_values.values(), values.values()))

    assert refusals(read, of_bytes(path.read_bytes())) > COUNT / 2


def with_other_fields(path):
    """The plans are as in the first format, and would take nearly all the draws."""
    plans = {}

    def without_plans(record):
        if "dispatches" not in record:
            return record
        plans[name := f"plan {len(plans)}"] = record
        return name

    for changed in of_values(json.loads(json.dumps(manifest_of(path)), object_hook=without_plans)):
        yield json.loads(
            json.dumps(changed), object_hook=lambda each: {k: plans.get(str(x), x) for k, x in each.items()}
        )


@each_sample
def test_other_fields_give_only_our_errors(path, tmp_path):
    """No plan runs, since what native code does with other sizes cannot be checked."""

    def read(manifest):
        contents, values = read_module(rewritten(path, tmp_path / "m", manifest))
        assert [np.asarray(x).shape for x in values.values()] == [each.shape for each in contents.weights]
        assert main(["run", str(tmp_path / "m"), "--describe"]) == 0
        if contents.generation:
            layout = contents.generation.layout
            assert chosen(layout.defaults, {}, layout.vocabulary) == layout.defaults
        with contextlib.suppress(gk.InputError):
            find_route(contents, SAMPLES[path][: len(contents.inputs)])

    assert refusals(read, with_other_fields(path)) > COUNT / 2


def test_no_damaged_spirv_reaches_a_driver():
    good = read_module(KEPT_SPIRV)[0].variants[0].plan.binaries[0]
    line, _, code = good.removeprefix(b"SPIR-V ").partition(b"\n")
    mutants = [*of_bytes(good), *(b"SPIR-V %b\n%b" % (each, code) for each in of_json(json.loads(line)))]

    def read(data):
        assert decode_shader(data).spirv == code

    assert refusals(read, mutants) > 2 * COUNT
