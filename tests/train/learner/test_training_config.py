import dataclasses
import hashlib
import logging

import pytest

import gradkiln as gk
from gradkiln import TrainingConfig
from gradkiln.train.session import engine_of

from programs.killed_fit import BATCH, blobs, classifier

BASE = TrainingConfig(
    learning_rate=0.3, batch_size=BATCH, epochs=8, grad_clip=0.1, early_stopping_patience=None
)
RECOMPUTING = BASE.with_gradient_checkpointing()
CHANGES = {
    "device_config": "vulkan",
    "learning_rate": 0.2,
    "batch_size": 16,
    "epochs": 7,
    "weight_decay": 0.5,
    "grad_clip": 100,
    "beta1": 0.5,
    "beta2": 0.5,
    "eps": 0.1,
    "scheduler": "cosine",
    "track_metrics": False,
    "log_interval": 3,
    "validation_split": 0.4,
    "early_stopping_patience": 1,
    "use_gradient_checkpointing": True,
    "checkpoint_segment_size": 1,
    "mixed_precision": "bf16",
    "loss_scale": 3.0,
    "reduction": "sum",
}


@pytest.fixture
def observe(any_device, cached, caplog, monkeypatch):
    monkeypatch.setenv("GRADKILN_DEVICE", any_device)
    caplog.set_level(logging.INFO, "gradkiln.fit")

    def observed(config):
        graph = classifier("batch", layers=2)
        variant = config.device_config, config.mixed_precision, config.loss_scale
        learner = gk.Learner.from_config(graph, config, cache=cached(graph, any_device, *variant)["cache"])
        caplog.clear()
        session = learner.fit(blobs(80))
        weights = hashlib.sha256(b"".join(array.tobytes() for array in learner.model().values()))
        step = next(bound for bound in engine_of(session).bound.values() if bound.entry.kind == "step")
        among_ranks = dataclasses.replace(engine_of(session).state.schema, ranks=2)
        return {
            "terms": set(engine_of(session).compiler.joined_terms("step", among_ranks).uses.values()),
            "weights": weights.hexdigest(),
            "device": engine_of(session).device.spec.backend,
            "metrics": list(learner.history()[0].train),
            "lines": caplog.text.count("steps in all"),
            "plan": (len(step.plan.buffers), step.plan.arenas, step.plan.binaries),
        }

    return observed


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(TrainingConfig)])
def test_each_field_changes_the_run(field, observe, need):
    if field == "device_config":
        need("vulkan")
        need("cpu")
    base = {"checkpoint_segment_size": RECOMPUTING}.get(field, BASE)
    shows = {"device_config": "device", "track_metrics": "metrics", "log_interval": "lines"}
    shows["reduction"] = "terms"
    shown = "plan" if "checkpoint" in field else shows.get(field, "weights")
    before = observe(base)[shown]
    assert observe(base)[shown] == before
    value = "cpu" if before == "vulkan" else CHANGES[field]
    assert observe(dataclasses.replace(base, **{field: value}))[shown] != before


def test_a_schedule_with_no_length_spans_the_fit_and_given_validation_ends_the_split(
    observe, any_device, cached
):
    graph = classifier("batch", layers=2)
    config = dataclasses.replace(BASE, scheduler={"name": "Linear", "end": "0.5"}, epochs=2)
    keywords = cached(graph, any_device, "auto", "none", 1.0)
    learner = gk.Learner.from_config(graph, config, **keywords)
    with pytest.raises(gk.InputError, match="gets its length from fit"):
        learner.step(blobs(BATCH))
    for _ in range(2):
        learner.fit(blobs(80), blobs(BATCH))
        rates = [record.train["learning_rate"] / 0.3 for record in learner.history()]
        assert rates == pytest.approx([1 - 0.5 * 9 / 20, 1 - 0.5 * 19 / 20])


@pytest.mark.parametrize("suffix", ["json", "toml"])
def test_round_trips(suffix, tmp_path):
    s = gk.schedules
    nested = s.chain([s.warmup(3, s.noam(5)), s.product(s.step(2), s.one_cycle(9))], [10])
    changed = TrainingConfig(**CHANGES)
    bare = changed.without_early_stopping().with_validation_split(None).with_scheduler(nested).with_fp16()
    for config in (TrainingConfig(), changed, dataclasses.replace(bare, grad_clip=None)):
        config.save(tmp_path / f"c.{suffix}")
        assert TrainingConfig.load(tmp_path / f"c.{suffix}") == config
    assert (bare.mixed_precision, bare.loss_scale) == ("fp16", 128) and changed != TrainingConfig()
    learner = gk.Learner.from_config(
        classifier(), TrainingConfig.from_toml(BASE.with_scheduler(nested).to_toml())
    )
    learner.load_scheduler(13)
    assert learner.lr_current() == 0.3 * nested(13)
    with pytest.raises(gk.InputError, match="scheduler of your own"):
        BASE.with_scheduler(lambda step: 1).to_json()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline, tmp_path):
    want = TrainingConfig(
        learning_rate=2e-4, mixed_precision="bf16", grad_clip=None, epochs=3
    ).without_metrics()
    texts = {
        "a.toml": '# réglages\nLearning-Rate = "2e-4"\nmixed_precision = "BF16"\ngrad_clip = false\n'
        'epochs = 3.0\ntrack_metrics = "False"\n',
        "a.txt": '{"learning_rate": " 2E-4",\n"mixed_precision": "BF16", "grad_clip": null, "epochs": "3",\n'
        '"track_metrics": false, // no "metrics"\n/* ,} */ }',
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert TrainingConfig.load(tmp_path / name) == want


@pytest.mark.parametrize(
    "text, message",
    [
        ("learning_rte = 1", "did you mean 'learning_rate'"),
        ("beta1 = 1", "beta1 must be at least 0 and less than 1"),
        ('learning_rate = "0,001"', "learning_rate must be"),
        ("learning_rate = nan", "learning_rate must be"),
        ("epochs = 2.5", "epochs must be an integer"),
        ("batch_size = true", "batch_size must be an integer"),
        ("grad_clip = 0", "grad_clip must be above 0"),
        ("validation_split = 20", "validation_split must be"),
        ("loss_scale = 0", "loss_scale must be"),
        ("track_metrics = [1]", "track_metrics must be true or false"),
        ('mixed_precision = "fp8"', "mixed_precision must be one of"),
        ('device_config = "gpu"', "device_config must be"),
        ('scheduler = "cosin"', "scheduler: .*did you mean 'cosine'"),
        ('scheduler = "cosine(warmpu=3)"', "did you mean 'warmup'"),
        ('scheduler = "exponential"', "missing a required argument: 'gamma'"),
        ('scheduler = "os.getcwd()"', "a schedule is written as"),
        ("epochs = 1\nEpochs = 2", "'epochs' is given twice"),
        ('{"epochs": 1, "epochs": 2}', "'epochs' is given twice"),
        ("\n", "is empty"),
        ("version = 2", "format version 2"),
        ("\nepochs: 3", "not valid TOML.*line 2"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(gk.GradkilnError, match=rf"c\.toml: .*{message}"):
        TrainingConfig.load(tmp_path / "c.toml")
