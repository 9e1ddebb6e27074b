import copy
import dataclasses
import os
import random
import zipfile

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cpu import host
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.deploy.module import archive
from gradkiln.deploy.module.archive import read_module
from gradkiln.deploy.module.routes import find_route
from gradkiln.deploy.module.targets import mismatch, target_of
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.plan import Buffer, Dispatch, ExecutionPlan, KernelCode, TensorMap

from support.modules import (
    KEPT,
    KEPT_HOPPER,
    KEPT_VULKAN,
    KEPT_WEIGHTS,
    forks_amid_runs,
    in_smallest_environment,
    kept_inputs,
    kept_outputs,
    manifest_of,
    rewritten,
    runs_kept,
)
from support.mutations import COUNT

RUN_KEPT = """
import numpy as np, gradkiln as gk
np.save(sys.argv[3], gk.load(sys.argv[1]).run(dict(np.load(sys.argv[2])))[0])
"""
RUN_AGAIN = """
import numpy as np, gradkiln as gk
module, inputs = gk.load(sys.argv[1]), {"x": np.ones((40960, 16), "f"), "ids": np.zeros(40960, "i")}
(want,) = module.run(inputs)
def run():
    assert (module.run(inputs)[0] == want).all()
"""


@runs_kept
def test_the_first_format_runs_on_its_own_thread_pool(tmp_path):
    inputs = kept_inputs(4099)
    np.savez(tmp_path / "in.npz", **inputs)
    in_smallest_environment(
        "cpu", RUN_KEPT, KEPT, tmp_path / "in.npz", tmp_path / "y.npy", GRADKILN_THREADS="3"
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), kept_outputs(inputs), atol=2e-5)


def test_the_first_format_runs_on_vulkan(need):
    module, inputs = gk.load(KEPT_VULKAN, need("vulkan")), kept_inputs(70)
    np.testing.assert_allclose(module.run(inputs)[0], kept_outputs(inputs), atol=2e-5)


def test_the_second_format_is_read_with_its_tensor_maps():
    contents, _ = read_module(KEPT_HOPPER)
    assert manifest_of(KEPT_HOPPER)["version"] == 2
    assert [len(code.tensor_maps) for code in contents.variants[0].plan.kernels] == [0, 0, 2]


def test_the_second_format_runs_on_hopper(need):
    if open_device(need("cuda")).spec.arch != "sm_90":
        pytest.skip("it was built for sm_90")
    # Whole numbers whose sums stay below 256, so that bf16 rounds nothing.
    x, w = np.random.default_rng(0).integers(-1, 2, (2, 512, 1024)).astype("float32")
    np.testing.assert_array_equal(gk.load(KEPT_HOPPER).run({"x": x, "w": w.T})[0], x @ w.T)


@pytest.mark.parametrize(
    ("kind", "stored", "left_out"),
    [
        (ExecutionPlan, "buffers arenas constants binaries kernels dispatches", "tuning"),
        (Buffer, "type slot arena offset", ""),
        (KernelCode, "name binary blocks threads arguments dynamic_shared_bytes tensor_maps", ""),
        (Dispatch, "kernel operands writes", "label origins operators nbytes flops collective narrow"),
    ],
)
def test_no_new_field_of_a_plan_is_dropped_unseen(kind, stored, left_out):
    """If running needs the new field, the manifest needs it too, and a new version."""
    assert {field.name for field in dataclasses.fields(kind)} == {*stored.split(), *left_out.split()}


def test_the_second_formats_fields_are_written_as_they_were(tmp_path):
    archive.write_module(tmp_path / "m", *read_module(KEPT_HOPPER))
    kept, written = manifest_of(KEPT_HOPPER), manifest_of(tmp_path / "m")
    for plan in (kept["folding"], *(variant["plan"] for variant in kept["variants"])):
        plan["kernels"] = [{"tensor_maps": []} | code for code in plan["kernels"]]
    kept["variants"] = [{"run_time": []} | variant for variant in kept["variants"]]
    assert written == {"generation": [], "torch_names": []} | kept | {
        "version": 3,
        "written_by": written["written_by"],
    }


def test_malformed_tensor_maps_are_refused(tmp_path):
    contents, values = read_module(KEPT)

    def written(*maps):
        kernels = tuple(dataclasses.replace(code, tensor_maps=maps) for code in contents.folding.kernels)
        changed = dataclasses.replace(
            contents, folding=dataclasses.replace(contents.folding, kernels=kernels)
        )
        archive.write_module(tmp_path / "m", changed, values)
        assert read_module(tmp_path / "m")[0] == changed
        return manifest_of(tmp_path / "m")["version"]

    map = TensorMap(1, 16, (8, 4), (16,), (8, 2))
    assert (written(), written(map)) == (3, 3)
    for change in ({"parameter": 9}, {"offset": 2**20}, {"strides": ()}, {"box": (8, 0)}):
        with pytest.raises(gk.DataError, match=r"tensor map|'box'"):
            written(map._replace(**change))


def test_a_field_from_a_later_writer_is_skipped(tmp_path):
    manifest = manifest_of(KEPT) | {"notes": {"any": []}}
    manifest["variants"][0]["plan"]["kernels"][0]["hint"] = 1
    assert read_module(rewritten(KEPT, tmp_path / "m", manifest))[0] == read_module(KEPT)[0]


@runs_kept
def test_a_child_that_is_forked_amid_a_run_can_run():
    forks_amid_runs(RUN_AGAIN, KEPT)


def test_what_was_read_is_written_the_same(tmp_path):
    contents, values = read_module(KEPT)
    archive.write_module(tmp_path / "again", contents, values)
    again, again_values = read_module(tmp_path / "again")
    assert again == contents
    for got, want in zip(again_values.values(), KEPT_WEIGHTS.values(), strict=True):
        np.testing.assert_array_equal(got, want.astype("float32"))


@pytest.mark.parametrize("kept", [0, 3, 100, 0.5, -30, -1])
def test_a_truncated_module_is_refused(tmp_path, kept):
    data = KEPT.read_bytes()
    (tmp_path / "cut").write_bytes(data[: int(kept * len(data)) if isinstance(kept, float) else kept])
    with pytest.raises(gk.DataError, match="truncated or damaged"):
        gk.load(tmp_path / "cut")


def test_what_is_no_module_is_refused(tmp_path):
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1")
    np.savez(tmp_path / "arrays.npz", x=[1])
    os.mkfifo(tmp_path / "pipe")
    rewritten(KEPT, tmp_path / "plans", {"format": "gradkiln-plans", "version": 1})
    for name in ("text", "arrays.npz", "plans"):
        with pytest.raises(gk.DataError, match="is not a gradkiln module"):
            gk.load(tmp_path / name)
    for name in ("pipe", "absent", ".", "a\0b"):
        with pytest.raises(gk.DataError, match="no module file"):
            gk.load(tmp_path / name)


def test_a_newer_format_is_refused_whatever_else_it_holds(tmp_path):
    newer = rewritten(KEPT, tmp_path / "m", {"format": "gradkiln-module", "version": 4}, {"novel/0": b""})
    with pytest.raises(gk.DataError, match=r"format version 4.*upgrade"):
        gk.load(newer)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../outside": b"x"}, "foreign member"),
        ({"blobs/../../outside": b"x"}, "foreign member"),
        ({"/outside": b"x"}, "foreign member"),
        ({"weights/1": None}, "lacks the member 'weights/1'"),
        ({"weights/0": b"1234"}, "'w' has 4 bytes"),
        ({"manifest.json": "[" * 100_000}, "limit of 32"),
        ({"manifest.json": "[" * 40 + "]" * 40}, "limit of 32"),
    ],
)
def test_bad_members_are_refused_and_nothing_is_extracted(tmp_path, members, message):
    (tmp_path / "in").mkdir()
    path = rewritten(KEPT, tmp_path / "in" / "m", members=members)
    with pytest.raises(gk.DataError, match=message):
        gk.load(path)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "in", path]


def test_a_blob_is_never_looked_for_outside_the_file(tmp_path):
    manifest = manifest_of(KEPT)
    (tmp_path / "code").write_bytes(b"x")
    manifest["folding"]["binaries"] = [str(tmp_path / "code")]
    with pytest.raises(gk.DataError, match="lacks the member"):
        gk.load(rewritten(KEPT, tmp_path / "m", manifest))


def test_the_limits_are_kept(tmp_path, monkeypatch):
    swollen = rewritten(KEPT, tmp_path / "m", None, {"weights/0": bytes(2**24)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(gk.DataError, match="larger than the file"):
        gk.load(swollen)
    contents, values = read_module(KEPT)
    for limit in ("MOST_MEMBERS", "MOST_MANIFEST_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(archive, limit, 2)
            with pytest.raises(gk.DataError, match="past the limit of 2"):
                gk.load(KEPT)
            with pytest.raises(gk.DataError, match="past the limit of 2"):
                archive.write_module(tmp_path / "new", contents, values)
    assert not (tmp_path / "new").exists()


def test_changed_bytes_are_refused_or_do_not_matter(tmp_path):
    data, (contents, values), draw, refused = KEPT.read_bytes(), read_module(KEPT), random.Random(0), 0
    headers = [n + k for n in range(len(data)) if data[n : n + 2] == b"PK" for k in range(60)]
    count = max(COUNT, 1000)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(draw.choice([1, 1, 2, 8])):
            at = draw.choice(headers) if draw.random() < 0.7 else draw.randrange(len(data))
            changed[at : at + draw.choice([1] * 8 + [0, 4])] = [draw.choice([0, 255, draw.randrange(256)])]
        (tmp_path / "m").write_bytes(changed)
        try:
            got, got_values = read_module(tmp_path / "m")
        except gk.DataError:
            refused += 1
        else:
            assert got == contents and all(map(np.array_equal, got_values.values(), values.values()))
    assert refused > count / 2


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [found for key in keys for found in [(*path, key), *places(value[key], (*path, key))]]


def test_a_malformed_manifest_gives_only_our_errors(tmp_path):
    original, draw, refused = manifest_of(KEPT), random.Random(0), 0
    odd = [None, True, -1, 0, 1, 3, 2**31, 10**30, 1.5, "", "x", "\ud800", [], [[]], [0], {}, {"name": 1}]
    for *path, key in places(original):
        for value in [..., *draw.sample(odd, 3)]:
            manifest = parent = copy.deepcopy(original)
            for step in path:
                parent = parent[step]
            if value is ...:
                del parent[key]
            else:
                parent[key] = value
            try:
                contents, _ = read_module(rewritten(KEPT, tmp_path / "m", manifest))
                find_route(contents, [(3, 16), (3,)])
            except gk.GradkilnError:
                refused += 1
    assert refused > 2 * len(places(original))


@runs_kept
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "aarch64"}, "is for cpu:aarch64, but this processor runs only x86-64"),
        ({"arch": "x86-64-v9"}, "this processor runs only"),
        ({"system": "Darwin"}, "built on Darwin"),
        ({"backend": "cuda", "arch": "sm_999"}, "is for cuda:sm_999, but"),
    ],
)
def test_a_module_for_another_machine_is_refused(tmp_path, change, message):
    manifest = manifest_of(KEPT)
    manifest["target"] |= change
    with pytest.raises(gk.DeviceError, match=message):
        gk.load(rewritten(KEPT, tmp_path / "m", manifest))


@runs_kept
def test_an_older_processor_refuses_wider_vectors(tmp_path, monkeypatch):
    manifest = manifest_of(KEPT)
    manifest["target"]["arch"] = "x86-64-v4"
    gk.load(KEPT)
    monkeypatch.setattr(host, "instruction_sets", lambda: ["x86-64-v3", "x86-64"])
    with pytest.raises(gk.DeviceError, match="runs only x86-64-v3, x86-64"):
        gk.load(rewritten(KEPT, tmp_path / "m", manifest))


@runs_kept
def test_the_device_follows_the_module(monkeypatch):
    monkeypatch.setenv("GRADKILN_DEVICE", "cuda:7")
    assert gk.load(KEPT).outputs == gk.load(KEPT, "auto").outputs == ["y"]
    with pytest.raises(gk.DeviceError, match="is for cpu:x86-64, not vulkan"):
        gk.load(KEPT, "vulkan")


def built_for(spec):
    return dataclasses.replace(read_module(KEPT)[0], target=target_of(spec))


def test_a_cubin_needs_its_own_architecture():
    contents = built_for(spec_for("sm_89"))
    assert mismatch(contents, spec_for("sm_89", "L4", 58)) == ""
    assert mismatch(contents, spec_for("sm_90", "H100")) == "H100 is sm_90"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_buffer_bytes": 2**16}, "262,144 bytes in one buffer"),
        ({"max_operands": 2}, "buffers a kernel"),
        ({"shared_bytes": 2**14}, "shared memory"),
        ({"max_iterations": 65535}, "ends loops"),
        ({"max_grid": 1}, "grids"),
    ],
)
def test_wgsl_needs_an_adapter_with_its_limits(limits, message):
    spec = DeviceSpec("vulkan", "a card", "discrete", 100, 1, 1, 1, alignment=64)
    assert mismatch(built_for(spec), dataclasses.replace(spec, name="another", arch="integrated")) == ""
    assert message in mismatch(built_for(spec), dataclasses.replace(spec, **limits))
