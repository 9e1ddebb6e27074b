"""Whatever a file holds, only gradkiln's own errors come out of its reader."""

import gzip
import io
import json
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli.data_files import load_data
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.plan import Buffer, Dispatch, ExecutionPlan, KernelCode
from gradkiln.ir.types import TensorType
from gradkiln.train.build import plan_file
from gradkiln.train.build.tuning_records import Records
from gradkiln.train.checkpoint import contents
from gradkiln.train.learner import schedule_text

from support.mutations import (
    COUNT,
    of_bytes,
    of_tensor_headers,
    of_values,
    of_words,
    refusals,
    tensor_file,
    tensor_header,
)
from support.paths import STORED
from support.stored_weights import GAIN, KEPT_CHECKPOINTS, WEIGHTS, four_storages
from support.train import assert_same, parameters, regression, samples

VERSION_1 = STORED / "version-1"
SPEC = DeviceSpec("cpu", "AMD EPYC", "x86-64-v4", 1, 1.0, 1e4, 1e5)
DEEP = "[" * 100_000 + "]" * 100_000


@pytest.fixture
def saved(tmp_path):
    def save(data, name="file"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


def zipped(members, compression=zipfile.ZIP_STORED, claim=None):
    """With a `claim`, the directory gives each member that size."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
            archive.getinfo(name).file_size = claim or len(data)
    return file.getvalue()


def idx(*shape, body=b""):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + body


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, mtime=0)], ids=["plain", "gzip"])
def test_idx_files(saved, pack):
    labels, good = saved(idx(2, body=b"\1\2"), "labels"), pack(idx(2, 2, 3, body=bytes(range(12))))
    assert refusals(lambda data: gk.MnistDataset.load(saved(data), labels), of_bytes(good)) > COUNT / 2


def test_an_idx_file_past_the_limit_is_refused_by_its_header(saved):
    images = saved(gzip.compress(idx(2**24, 28, 28)))
    with pytest.raises(gk.DataError, match="past the limit of 8,589,934,592"):
        gk.MnistDataset.load(images, images)


@pytest.mark.parametrize("name", ["config.json", "config.toml"])
def test_configs(saved, name):
    good = (VERSION_1 / name).read_text()
    mutants = [*of_bytes(good.encode()), *of_words(good)]
    mutants += map(json.dumps, of_values(json.loads((VERSION_1 / "config.json").read_text())))
    assert refusals(lambda data: gk.TrainingConfig.load(saved(data, name)), mutants) > COUNT


def test_schedules_as_text():
    good = "chain([one_cycle(9, 0.3, 2, 4), warmup(2, noam(3, 8)), step(2, warmup=1), linear(7)], [1, 3, 5])"
    mutants = [*of_words(good), *(f"constant({'-' * count}1)" for count in (2000, 20_000))]

    def read(text):
        config = gk.TrainingConfig(scheduler=text)
        with np.errstate(all="ignore"):
            schedule_text.parse(config.scheduler, 10)(np.arange(9))

    assert refusals(read, mutants) > COUNT / 2


# Left to a backtracking pattern or to the parsers, each of the last six takes minutes or gigabytes.
@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.toml", "#" * 2**20 + "\nepochs = 1", "past the limit of 1,048,576"),
        ("a.json", '{"epochs": ' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
        ("a.json", '{"epochs": ' + DEEP + "}", "not valid JSON"),
        ("a.toml", "a." * 400_000 + "a = 1", "limit of 32"),
        ("a.toml", 'epochs = "' + "1" * 900_000 + 'x"', "epochs must be"),
        ("a.json", "{" + "/* " * 300_000, "not valid JSON"),
        ("a.json", '{"' + '\\"' * 400_000, "not valid JSON"),
        ("a.json", "{" + "\r" * 900_000 + "x", "not valid JSON"),
        ("a.json", '{"epochs": ' + "1" * 400_000 + "x" + "," * 400_000, "limit of 8,192"),
    ],
    ids=["long", "nested", "bottomless", "dotted", "digits", "comments", "quotes", "returns", "commas"],
)
def test_configs_that_would_take_long(saved, name, text, named):
    with pytest.raises(gk.GradkilnError, match=named):
        gk.TrainingConfig.load(saved(text, name))


@pytest.fixture
def plan_members(tmp_path):
    buffers = Buffer(TensorType((2,), "float32"), "x"), Buffer(TensorType((2,), "float32"))
    kernel, dispatch = KernelCode("copy", 0, 1, 1, (0, 1)), Dispatch(0, (0, 1), (1,), "copy")
    plan = ExecutionPlan(buffers, (8,), {1: bytes(8)}, (b"code",), (kernel,), (dispatch,), {"kernel": ""})
    plan_file.write_plans(tmp_path / "plans", (("a", "b"),), {(("c", "d"),): plan})
    with zipfile.ZipFile(tmp_path / "plans") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_plan_caches(saved, plan_members):
    manifests = [*map(json.dumps, of_values(json.loads(plan_members["manifest.json"]))), DEEP]
    mutants = [
        *of_bytes(zipped(plan_members)),
        *(zipped(plan_members | {"manifest.json": m}) for m in manifests),
    ]
    assert refusals(lambda data: plan_file.read_plans(saved(data)), mutants) > COUNT / 2


def test_a_plan_cache_cannot_unpack_without_bound(saved, plan_members):
    with pytest.raises(gk.DataError, match="past the limit of 268,435,456"):
        plan_file.read_plans(saved(zipped(plan_members, claim=2**29)))
    with pytest.raises(gk.DataError, match="compressed"):
        plan_file.read_plans(saved(zipped(plan_members, zipfile.ZIP_DEFLATED)))


@pytest.mark.parametrize("manifest", ["[" * 40 + "]" * 40, DEEP], ids=["nested", "bottomless"])
def test_a_plan_cache_cannot_nest_without_bound(saved, plan_members, manifest):
    with pytest.raises(gk.DataError, match="limit of 32"):
        plan_file.read_plans(saved(zipped(plan_members | {"manifest.json": manifest})))


def with_headers(path, count=COUNT):
    """The checkpoint with other headers, each under its right checksum."""
    header, body = tensor_header(path.read_bytes())
    good = json.loads(header["__metadata__"]["gradkiln"])
    for text in [*map(json.dumps, of_values(good, count)), DEEP]:
        metadata = {"gradkiln": text, "gradkiln_crc32": str(zlib.crc32(text.encode()))}
        yield tensor_file(header | {"__metadata__": header["__metadata__"] | metadata}, body)


def test_checkpoints(saved, build, any_device):
    path, session = VERSION_1 / "session.safetensors", build(regression(), any_device, ema_decay=0.5)

    def load(data):
        session.set_parameter("out.b", np.zeros(3))
        before = parameters(session)
        try:
            session.load_checkpoint(saved(data))
        except gk.GradkilnError:
            assert_same(parameters(session), before)
            raise

    assert refusals(load, [*of_bytes(path.read_bytes()), *with_headers(path)]) > COUNT


@pytest.mark.parametrize("path", KEPT_CHECKPOINTS, ids=lambda path: path.stem)
def test_checkpoints_of_stored_weights_load_the_right_values_or_none(path, saved, build, any_device):
    session, good = build(four_storages(), any_device), path.read_bytes()
    mutants = [*of_bytes(good), *of_tensor_headers(good), *with_headers(path)]
    header, body = tensor_header(good)
    if stored := json.loads(header["__metadata__"].get("gradkiln_stored", "{}")):
        changes = [
            {name: [shape, kind]} for name in stored for kind in stored for shape in ([3, 70], [70], [])
        ]
        for changed in [*of_values(stored), *(stored | change for change in changes)]:
            metadata = header["__metadata__"] | {"gradkiln_stored": json.dumps(changed)}
            mutants.append(tensor_file(header | {"__metadata__": metadata}, body))

    def load(data):
        session.set_parameter("gain", np.zeros(3))
        try:
            session.load_checkpoint(saved(data))
        except gk.GradkilnError:
            assert_same(parameters(session), WEIGHTS | {"gain": np.zeros(3)})
            raise
        assert_same(parameters(session), WEIGHTS | {"gain": GAIN})

    assert refusals(load, mutants) > 2 * COUNT


def test_the_checksum_of_a_weight_that_is_left_out_is_a_whole_number(tmp_path):
    checkpoint = contents.read(KEPT_CHECKPOINTS[1])
    checkpoint.header.left_out["nf4"] = "nf4", float("inf")
    contents.write(checkpoint, tmp_path / "file")
    with pytest.raises(gk.DataError, match="is damaged"):
        contents.read(tmp_path / "file")


def test_a_checkpoint_with_a_header_past_the_limit(saved):
    with pytest.raises(gk.DataError, match="too large"):
        contents.read(saved(struct.pack("<Q", 100_000_001) + b"{}"))


def test_the_place_of_a_fit(any_device, tmp_path, monkeypatch):
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda _: None)
    latest = Path("checkpoints", "step-000000006.safetensors")
    builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer().num_epochs(3).early_stopping()
    learner = builder.build(regression(), gk.Optimizer.sgd(0.01), device=any_device)

    def resume(data):
        shutil.rmtree(tmp_path / latest.parent, ignore_errors=True)
        (tmp_path / latest.parent).mkdir()
        (tmp_path / latest).write_bytes(data)
        learner.fit(gk.DataLoader(samples(12), batch_size=4))

    assert refusals(resume, with_headers(VERSION_1 / "fit" / latest, COUNT // 3)) > COUNT / 10


def test_tuning_records_lose_only_their_damaged_lines(saved):
    good = (VERSION_1 / "tuning.jsonl").read_bytes()
    values = of_values([json.loads(line) for line in good.splitlines()])
    mutants = [*of_bytes(good), *("\n".join(map(json.dumps, lines)).encode() for lines in values)]
    mutants += [good.replace(b"192", b"[" * depth + b"]" * depth) for depth in range(800, 1000, 3)]

    def read(data):
        records = Records(SPEC, saved(data + b"\n" + good), trials=True)
        assert records.of_kind["trial"][-1]["us"] == 60.293 and records.runs_of("5f46a3d83dc3a4bf")
        records.tuned(lambda: "5f46a3d83dc3a4bf")
        records.tuned(lambda: "another step")

    assert refusals(read, mutants) == 0


def test_tuning_records_past_the_limits(saved, caplog):
    choice = (VERSION_1 / "tuning.jsonl").read_text().splitlines()[2]
    path = saved(choice.replace("192", "[" * 40 + "]" * 40) + "\n" + choice + " " * 2**20)
    assert not Records(SPEC, path).of_kind["choice"]
    assert "limit of 32" in caplog.text and "limit of 1,048,576" in caplog.text
    with open(path, "r+b") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(gk.DataError, match="past the limit of 1,073,741,824"):
        Records(SPEC, path)
    path.unlink()


def npy(header="{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}"):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header.encode())) + header.encode() + bytes(24)


@pytest.mark.filterwarnings("ignore")
def test_npz_files(saved):
    members = [*of_bytes(npy()), *map(npy, of_words(npy()[10:-24].decode()))]
    members.append(npy("{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000, 1000000000)}"))
    mutants = [zipped({"x.npy": member}) for member in members]
    for compression in (zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA):
        mutants += of_bytes(zipped({"x.npy": npy()}, compression))

    def read(data):
        assert isinstance(load_data(saved(data, "data.npz"), ["x"], "labels")[0]["x"], np.ndarray)

    assert refusals(read, mutants) > 2 * COUNT


def test_an_npz_file_past_the_limit_is_refused_by_its_directory(saved):
    with pytest.raises(gk.DataError, match="past the limit of 68,719,476,736"):
        load_data(saved(zipped({"x.npy": npy()}, claim=2**37), "data.npz"), ["x"], "labels")
