import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.build.compiler import RUN
from gradkiln.train.metrics.meter import Meter, Totals
from gradkiln.train.session import engine_of

CLASSES = 7


def scorer(scores=("batch", CLASSES), labels=("batch",), dtype="int32"):
    """Its scores are its input, whatever it learns."""
    g = gk.Graph()
    x = g.input("x", list(scores))
    g.input("labels", list(labels), dtype=dtype)
    g.set_outputs({"loss": g.mean(x * x) + g.parameter("unused", [], init=0.0) * 0, "scores": x})
    return g


def evaluate(session, metrics, batches):
    engine, totals = engine_of(session), Totals()
    meter = Meter(engine, metrics)
    for batch in batches:
        given = engine.checker.check(batch)
        types = {name: each.type for name, each in given.items()}
        bound = engine.prepare(RUN, engine.all_outputs, types, engine.evaluation, meter)
        engine.evaluation.write(given)
        engine.launch(bound)
    return meter.values(Totals.from_record((totals + meter.snapshot()()).record()))


def per_class(predicted, labels, classes):
    rows = [
        [((predicted == c) & (labels == c)).sum(), (predicted == c).sum(), (labels == c).sum()]
        for c in classes
    ]
    right, said, there = np.array(rows, float).T
    precision, recall = right / np.maximum(said, 1), right / np.maximum(there, 1)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-30)
    return {"precision": precision.mean(), "recall": recall.mean(), "f1": f1.mean()}


class MeanScore:
    name = "mean_score"

    def statistics(self, outputs, batch):
        assert np.array_equal(outputs[1], batch["x"], equal_nan=True)
        return outputs[1].sum(dtype="f8"), outputs[1].size

    def value(self, totals):
        return totals[0] / totals[1]


def test_an_epochs_values_count_every_sample_once(device):
    random = np.random.default_rng(0)
    # Whole numbers make ties, and class 6 is neither predicted nor present.
    x, labels = random.integers(-2, 3, (23, CLASSES)).astype("f4"), random.integers(0, 6, 23)
    x[:, 6], labels[[1, 2, 20]] = -9, -100
    session = gk.build_session(scorer(), device=device)
    metrics = [gk.LossMetric(), gk.AccuracyMetric("scores"), gk.TopKAccuracyMetric(3), gk.PerplexityMetric()]
    metrics += [
        gk.PrecisionMetric(),
        gk.RecallMetric(),
        gk.F1Metric(),
        gk.LearningRateMetric(),
        gk.ThroughputMetric(),
    ]
    meter = engine_of(session).meter = Meter(engine_of(session), metrics)
    session.set_schedule(gk.schedules.exponential(0.5))
    snapshots = []
    for rows in (slice(10), slice(10, 20), slice(20, 23)):
        session.step({"x": x[rows], "labels": labels[rows]})
        snapshots += [meter.snapshot()] if rows.stop != 20 else []
    totals = sum((later() for later in snapshots), Totals())
    values, scores, classes = meter.values(totals), x[labels >= 0].astype("f8"), labels[labels >= 0]
    assert (totals.steps, totals.samples) == (3, 23)
    assert values.pop("throughput") == pytest.approx(23 / totals.seconds)
    chances = np.exp(scores[np.arange(20), classes]) / np.exp(scores).sum(1)
    best = np.argsort(-scores, 1, kind="stable")
    expected = {"loss": (x * x).mean(), "accuracy": (best[:, 0] == classes).mean(), "learning_rate": 0.0025}
    expected["top_3_accuracy"] = (best[:, :3] == classes[:, None]).any(1).mean()
    expected["perplexity"] = np.exp(-np.log(chances).mean())
    assert values == pytest.approx(expected | per_class(best[:, 0], classes, range(6)), rel=1e-5)
    assert all(map(math.isnan, meter.values(meter.snapshot()()).values()))


def test_perplexity_is_not_a_mean_of_batch_means(device):
    session = gk.build_inference_session(scorer((1, 3, 2), (1, 3)), device=device)
    half = {"x": np.zeros((1, 3, 2)), "labels": [[0, -100, -100]]}
    eighth = {"x": np.log([[[1, 7]] * 3]), "labels": [[0, 0, 0]]}
    assert evaluate(session, [gk.PerplexityMetric()], [half, eighth]) == {
        "perplexity": pytest.approx(5.656854)
    }


def test_dense_labels_and_rows_with_a_nan(any_device):
    session = gk.build_inference_session(scorer(("batch", 3), ("batch", 3), "float32"), device=any_device)
    x, labels = [[1, 2, 0], [3, 2, 0], [0, np.nan, 0], [0, 1, np.nan]], np.eye(3)[[1, 1, 1, 2]] * 0.7 + 0.1
    metrics = [gk.AccuracyMetric(), gk.TopKAccuracyMetric(2), gk.RecallMetric(average="micro")]
    found = evaluate(session, metrics, [{"x": x, "labels": labels}])
    assert found == {"accuracy": 0.25, "top_2_accuracy": 0.5, "recall": 0.25}


def test_one_logit_is_two_classes(any_device):
    session = gk.build_inference_session(scorer(("batch", 1), ("batch", 1), "float32"), device=any_device)
    x, labels = np.array([2, 1, 3, -1, 0.0]), np.array([1, 0, 0, 1, 0])
    metrics = [
        gk.AccuracyMetric(),
        gk.PrecisionMetric(),
        gk.RecallMetric(),
        gk.F1Metric(),
        gk.PerplexityMetric(),
    ]
    expected = {"accuracy": 0.4, "perplexity": np.exp(np.logaddexp(0, x * (1 - 2 * labels)).mean())}
    found = evaluate(session, metrics, [{"x": x, "labels": labels}])
    assert found == pytest.approx(expected | per_class(x > 0, labels, [1]), rel=1e-5)


def test_only_a_users_metric_breaks_up_a_submission(gpu_like, submissions):
    random = np.random.default_rng(1)
    data = {"x": random.normal(size=(128, CLASSES)).astype("f4"), "labels": random.integers(0, CLASSES, 128)}
    session = gk.build_session(scorer(), device=gpu_like)
    trainer, engine = gk.Trainer(session, gk.TrainConfig(log_interval=0)), engine_of(session)
    expected = {"accuracy": (data["x"].argmax(1) == data["labels"]).mean(), "mean_score": data["x"].mean()}
    for metrics, count in (([gk.AccuracyMetric()], 1), ([gk.AccuracyMetric(), MeanScore()], 16)):
        engine.meter = Meter(engine, metrics)
        submissions.clear()
        trainer.train(gk.DataLoader(data, batch_size=8), 1)
        found = engine.meter.values(engine.meter.snapshot()())
        assert found == pytest.approx({metric.name: expected[metric.name] for metric in metrics}, rel=1e-5)
        assert len(submissions) == count
    assert engine.compiler.cache.compiled <= 3


def test_metrics_are_part_of_a_cached_plans_key(any_device, tmp_path):
    batch = {"x": [[0, 1, 2, 3, 4, 5, 6]] * 2, "labels": [5, 4]}
    for k, expected, compiled in ((2, 0.5, 1), (3, 1.0, 1), (2, 0.5, 0)):
        session = gk.build_session_cached(scorer(), tmp_path / "plans", device=any_device)
        assert list(evaluate(session, [gk.TopKAccuracyMetric(k)], [batch]).values()) == [expected]
        assert engine_of(session).compiler.cache.compiled == compiled


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [gk.AccuracyMetric], "a metric is an object"),
        (lambda: [gk.AccuracyMetric(output=2)], "no output 2"),
        (lambda: [gk.AccuracyMetric(target="label")], "did you mean 'labels'"),
        (lambda: [gk.AccuracyMetric(output=0)], "classes on the last axis"),
        (lambda: [gk.F1Metric(), gk.F1Metric(average="micro")], "two metrics are named 'f1'"),
        (lambda: [gk.F1Metric(average="weighted")], "average must be"),
        (lambda: [gk.F1Metric(average=7)], "none of the 7 classes"),
        (lambda: [gk.TopKAccuracyMetric(0)], "k must be"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused(any_device, make, message):
    session = gk.build_session(scorer(), device=any_device)
    with pytest.raises(gk.InputError, match=message):
        evaluate(session, make(), [{"x": np.zeros((2, CLASSES)), "labels": [0, 1]}])
