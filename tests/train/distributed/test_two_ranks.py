"""One launch of two ranks runs everything in programs/rank_runs.py. GRADKILN_TEST_RANKS asks for more."""

import itertools
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest

from gradkiln.backends.cpu.host import thread_count
from gradkiln.frontend.analysis.parameter_info import initial_value

from programs import rank_runs
from programs.rank_runs import BATCH, samples
from support import nccl
from support.launch import launch

RANKS = int(os.environ.get("GRADKILN_TEST_RANKS", "2"))
SETUPS = os.environ.get("GRADKILN_TEST_RANK_DEVICES", "cpu cuda:0 nccl").split()
RUNS = [
    "trainer",
    "own_loop",
    "summed",
    "guarded",
    "gradients",
    "fit",
    "mixing",
    "apart",
    "stored",
    "ragged",
    "overflow",
    "refusals",
    "process",
]


@pytest.fixture(scope="module", params=SETUPS)
def job(request, need, tmp_path_factory):
    devices = request.param
    first = nccl.needed(need) if devices == "nccl" else need(re.split("[:,]", devices)[0])
    runs = RUNS + ["stood_in"] * (devices == "cpu")
    folder = tmp_path_factory.mktemp("ranks")
    environment = {name: value for name, value in os.environ.items() if name != "GRADKILN_THREADS"}
    done = launch(rank_runs.__file__, folder, devices, *runs, ranks=RANKS, env=environment)
    assert done.returncode == 0, done.stderr
    results = {name: [dict(np.load(folder / f"{name}-{n}.npz")) for n in range(RANKS)] for name in runs}
    return SimpleNamespace(devices=devices, first=first, folder=folder, log=done.stdout, **results)


def assert_all_have(job, run, expected, atol=1e-6):
    results = getattr(job, run)
    for result in results:
        for name, value in expected.items():
            np.testing.assert_allclose(result[name], value, rtol=1e-5, atol=atol, err_msg=name)
            if "," not in job.devices:
                np.testing.assert_array_equal(result[name], results[0][name])


class Twin:
    """The model in NumPy and float64, in one process."""

    def __init__(self, loss="mean"):
        graph, self.loss = rank_runs.model(), loss
        self.weights = {name: initial_value(graph, name, 0).astype("f8") for name in graph.parameters}
        self.velocity = dict.fromkeys(self.weights, 0)

    def gradients(self, x, labels):
        w, counted = self.weights, labels >= 0
        hidden = np.tanh(x @ w["hidden.weight"] + w["hidden.bias"])
        chances = np.exp(hidden @ w["head.weight"] + w["head.bias"])
        chances /= chances.sum(1, keepdims=True)
        scale = (1 if self.loss == "mean" else 0.5) / counted.sum() + (self.loss == "sum")
        loss = -np.log(chances[counted, labels[counted]]).sum() * scale
        logits = (chances - (labels[:, None] == np.arange(chances.shape[1]))) * counted[:, None] * scale
        back, head = logits @ w["head.weight"].T, hidden.T @ logits
        if self.loss == "terms":
            loss, back = loss + 0.1 * np.mean(hidden**2), back + 0.2 * hidden / hidden.size
        if self.loss != "mean":
            loss, head = loss + 0.01 * np.sum(w["head.weight"] ** 2), head + 0.02 * w["head.weight"]
        back *= 1 - hidden**2
        return loss, dict(zip(w, (x.T @ back, back.sum(0), head, logits.sum(0)), strict=True))

    def train(self, data, epochs, lr, momentum=0.0, seed=0, drop=False):
        """Each step's loss, and each epoch's mean."""
        count, span, losses, means = len(data["x"]), BATCH * RANKS, [], []
        for epoch in range(epochs):
            order = np.random.default_rng([seed, epoch]).permutation(count)[: count - count % span * drop]
            batches = np.split(order, range(span, len(order), span))
            for rows in batches:
                loss, gradients = self.gradients(data["x"][rows], data["labels"][rows])
                losses.append(loss)
                for name, gradient in gradients.items():
                    self.velocity[name] = momentum * self.velocity[name] + gradient
                    self.weights[name] -= lr * self.velocity[name]
            mean = np.average(losses[-len(batches) :], weights=list(map(len, batches)))
            means.append((epoch, mean, len(batches)))
        return losses, means


def test_a_trainer_gives_the_weights_of_one_process_though_data_and_labels_divide_unevenly(job):
    twin = Twin()
    losses, epochs = twin.train(samples(51, ignored=0.3), 2, 0.3, momentum=0.5, seed=2)
    assert_all_have(
        job, "trainer", twin.weights | {"losses": losses, "epochs": epochs, "batches": len(losses) / 2}
    )


def test_a_loop_over_a_loader_weights_each_term_of_the_loss_as_one_process_does(job):
    twin = Twin("terms")
    losses, _ = twin.train(samples(36, seed=1), 1, 0.3)
    assert_all_have(job, "own_loop", twin.weights | {"losses": losses})


def test_ranks_whose_batches_have_different_bounds_train_as_one_process_does(job):
    twin, losses = Twin(), []
    for step in range(len(rank_runs.RAGGED)):
        parts = [rank_runs.ragged_samples(step, rank)[1] for rank in range(RANKS)]
        loss, gradients = twin.gradients(*(np.concatenate([x[name] for x in parts]) for name in parts[0]))
        losses.append(loss)
        for name, gradient in gradients.items():
            twin.weights[name] -= 0.3 * gradient
    assert_all_have(job, "ragged", twin.weights | {"losses": losses})


def test_a_sum_adds_up_beside_other_terms_and_a_fixed_batch_size_drops_what_fills_no_step(job):
    twin = Twin("sum")
    _, epochs = twin.train(samples(53), 2, 0.02, drop=True)
    assert_all_have(job, "summed", twin.weights | {"epochs": epochs})


def test_a_clamped_count_is_of_all_ranks_and_steps_and_those_with_no_labels_add_nothing(job):
    mean = BATCH * RANKS + BATCH / 2
    assert_all_have(job, "guarded", {"w": 1 - mean - 0.5, "loss": mean + 0.25})
    assert all("gradients differ" in str(each["refusal"]) for each in job.guarded)


def test_adam_gets_the_combined_batchs_gradients_when_one_rank_has_no_labels(job):
    twin, data = Twin(), samples(BATCH * RANKS, seed=3, ignored=0.2)
    data["labels"][:BATCH] = -100
    loss, gradients = twin.gradients(**data)
    expected = {"loss": loss}
    for name, gradient in gradients.items():
        expected[f"gradient {name}"] = gradient
        expected[f"gradkiln/state:first_moment:{name}"] = 0.1 * gradient
        expected[name] = twin.weights[name] - 0.01 * gradient / (abs(gradient) + 1e-8)
    assert_all_have(job, "gradients", expected)


def test_a_sharded_fit_with_every_option_is_that_of_one_process(job, tmp_path):
    alone = rank_runs.fit(BATCH * RANKS, job.first, tmp_path)
    assert 1 < len(alone["history"]) < 9, "it should stop early"
    assert_all_have(job, "fit", alone)
    written = {path.name for path in (job.folder / "fit").iterdir()}
    assert written == {path.name for path in tmp_path.iterdir()}
    assert len(list(job.folder.glob("fit/tensorboard/*"))) == len(list(tmp_path.glob("tensorboard/*")))


def test_rules_that_mix_elements_are_those_of_one_process_under_sharding(job, tmp_path):
    # Summing in another order may round one of Muon's bfloat16 the other way: 2% of its updates of 0.02.
    assert_all_have(job, "mixing", rank_runs.mixing(BATCH * RANKS, job.first, tmp_path), atol=4e-4)


def test_ranks_start_from_the_leaders_weights_and_average_running_statistics(job):
    batches = np.array([each["x"] for each in job.apart])
    mean, variance = batches.mean((0, 1)), batches.var(1, ddof=1).mean(0)
    assert_all_have(
        job, "apart", {"head.bias": 1.0, "mean": 0.75 + mean / 4, "variance": 0.75 + variance / 4}
    )


def test_what_is_set_on_some_ranks_alone_never_parts_their_models(job):
    assert_all_have(job, "apart", {"edited": 7.0})
    assert all("0.0) on rank 0, but Optimizer('sgd', 0.5) on" in str(each["refusal"]) for each in job.apart)


def test_ranks_with_different_arrays_are_refused(job):
    assert all("the ranks hold different training arrays" in str(each["other data"]) for each in job.apart)


def test_each_rank_has_its_own_masks_and_gets_them_again_from_a_checkpoint(job):
    assert len({each["kept"].tobytes() for each in job.apart}) == RANKS
    assert len({each["later"][0].tobytes() for each in job.apart}) == RANKS
    for each in job.apart:
        assert (each["later"][0] == each["later"][1]).all() and (each["later"][0] != each["kept"]).any()


def test_the_leader_may_save_alone_and_the_others_wait_for_a_save_that_they_join(job):
    assert all(each["files"].tolist() == ["alone.safetensors", "session.safetensors"] for each in job.apart)


def test_checkpoints_of_stored_weights_give_every_rank_the_leaders(job):
    assert_all_have(job, "stored", dict.fromkeys(("whole", "unfrozen"), job.stored[0]["saved"]))


def test_an_overflow_on_one_rank_skips_the_update_on_all(job):
    assert_all_have(job, "overflow", {"w0": -0.01, "w1": -0.01, "w2": -0.02, "scale": 2048})


def test_sharding_divides_the_optimizers_memory(job):
    assert_all_have(job, "overflow", {"bytes": [2 * 4 * (4096 + 1), 2 * 4 * (-(-4096 // RANKS) + 1)]})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("graph", "parameter 'mean': absent on rank 0, but float32[5] (not trained) on rank 1"),
        ("rate", "optimizer: Optimizer('sgd', 0.1) on rank 0, but Optimizer('sgd', 1.1) on rank 1"),
        ("order", "training shuffling: seed 0 on rank 0, but seed 1 on rank 1"),
        ("epochs", "epochs: range(0, 1) on rank 0, but range(0, 2) on rank 1"),
        ("few", f"fewer than one batch of 32 for each of {RANKS} ranks"),
        ("devices", f"one for each rank on a machine, but {RANKS} ranks were launched"),
        ("checkpoint", "DataError: there is no checkpoint file at"),
        ("saving", "DataError: "),
        ("shards", "DataError: cannot write the checkpoint"),
        ("broken", "TrainingError: 'head.bias' holds values that are not finite"),
    ],
)
def test_every_rank_refuses_with_the_cause(job, name, message):
    assert all(message in str(each[name]) for each in job.refusals)


def test_the_leader_alone_logs_and_the_cores_are_split(job, monkeypatch):
    assert f"rank 0: {RANKS} ranks on " in job.log and "rank 1:" not in job.log
    monkeypatch.delenv("GRADKILN_THREADS", raising=False)
    assert {int(each["threads"]) for each in job.process} == {max(1, thread_count() // RANKS)}


def test_a_process_that_a_rank_forks_or_starts_is_alone(job):
    assert_all_have(job, "process", {"children": [1, 1]})


def test_the_log_names_what_carries_the_gradients(job):
    how = {"cpu": "over MPI\n", "cuda:0": "since some share a card\n", "nccl": "over NCCL 2."}
    assert how.get(job.devices, "over ") in job.log


def test_nccl_gets_matching_calls_from_graphs_that_were_captured_together(job):
    """The stand-in checks each call. In an epoch's last step, rank 0 alone has another plan."""
    if job.devices != "cpu":
        pytest.skip("the stand-in works on the host's memory")
    expected = {f"{run} {name}": x for run in ("trainer", "fit") for name, x in getattr(job, run)[0].items()}
    assert_all_have(job, "stood_in", expected)
    captures = [stream for stream, _ in itertools.groupby(job.stood_in[0]["streams"])]
    assert captures == [0, 1, 0, 1, 2]


def test_each_plan_is_compiled_once(job):
    if "," in job.devices:
        pytest.skip("each kind of device needs plans of its own")
    plans = [plan for each in job.process for plan in each["compiled"].tolist()]
    assert len(plans) == len(set(plans)) > 10
