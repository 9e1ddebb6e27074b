import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.program import Builder
from gradkiln.ir.state import update_rule
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.training.squared_norm import sum_of_squares
from gradkiln.train.engine.gradients import GradientStore
from gradkiln.train.session import engine_of

from support.plans import BRANCHING, plan_of
from support.train import Twin, assert_same, close, parameters, regression, samples, start_values

SGD = gk.Optimizer.sgd(0.01)


def test_a_scheduled_clipped_accumulating_adamw_matches_pytorch(build, device):
    torch = pytest.importorskip("torch")
    optimizer = gk.Optimizer.adamw(0.05, weight_decay=0.3).without_decay("*.b").with_grad_clip(1.5)
    session = build(regression(), device, optimizer=optimizer.with_accumulation(2), ema_decay=0.9)
    session.set_schedule(gk.schedules.cosine(50))
    session.set_lr_multiplier("out.", 0.5)
    w, b = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in start_values().values())
    groups = [{"params": [w]}, {"params": [b], "weight_decay": 0, "lr": 0.025}]
    theirs = torch.optim.AdamW(groups, 0.05, weight_decay=0.3)
    schedule, norms, average = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 50), [], w.detach().clone()
    for step in range(50):
        batch = samples(8, step)
        for half in (slice(4), slice(4, 8)):
            session.step({name: array[half] for name, array in batch.items()})
        x, labels = (torch.tensor(array).double() for array in batch.values())
        theirs.zero_grad()
        torch.nn.functional.mse_loss(x @ w + b, labels).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_([w, b], 1.5)))
        theirs.step()
        schedule.step()
        average += 0.1 * (w.detach() - average)
    assert min(norms) < 1.5 < max(norms)
    close(session.read_param("fc.w"), w.detach())
    close(session.read_param("out.b"), b.detach())
    with session.use_ema():
        close(session.read_param("fc.w"), average)


def test_many_tensors_are_clipped_together_at_any_threshold(device):
    random, g = np.random.default_rng(0), gk.Graph()
    shapes = [(3, 5)] * 24 + [(), (130, 64), (4099,), (4099,), (3, 1367), (1367, 3), (4101,)]
    starts = {f"w{n}": random.normal(size=shape).astype("f4") for n, shape in enumerate(shapes)}
    g.set_outputs(
        [sum(g.sum(g.parameter(name, a.shape, init=a) ** 2) for name, a in starts.items()), g.scalar(0)]
    )
    session = gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(0.1).with_grad_clip(50))
    session.step()
    norm = 2 * np.sqrt(sum((a.astype("f8") ** 2).sum() for a in starts.values()))
    close(engine_of(session).state.read(update_rule.NORM), norm)
    session.set_optimizer(gk.Optimizer.sgd(0.1).with_grad_clip(1e6))
    session.step()
    for name, start in starts.items():
        close(session.read_param(name), start * (1 - 0.2 * 50 / norm) * 0.8)
    assert engine_of(session).compiler.cache.compiled == 1


def test_the_norm_of_many_small_tensors_is_one_kernel():
    b = Builder()
    norm = b.emit("sqrt", sum_of_squares(b, [b.slot(f"g{n}", TensorType((3, n + 1))) for n in range(24)]))
    plan, _ = plan_of(run_passes(b.finish({"norm": norm}), PassContext(BRANCHING)), BRANCHING)
    assert len(plan.dispatches) == 1


def test_large_tensors_of_one_size_share_their_launches_and_are_read_once():
    b, shapes = Builder(), [(2048, 1024), (1024, 2048)] * 15
    tensors = [b.slot(f"g{n}", TensorType(shape)) for n, shape in enumerate(shapes)]
    module = run_passes(b.finish({"squares": sum_of_squares(b, tensors)}), PassContext(BRANCHING))
    dispatches = plan_of(module, BRANCHING)[0].dispatches
    assert len(dispatches) == 3
    assert sum(each.nbytes for each in dispatches) < 1.01 * sum(x.type.nbytes for x in tensors)


def tagger(reduction):
    g = gk.Graph()
    logits = gk.nn.Linear(g, "head", 5, 3)(g.input("x", ["batch", 2, 5]))
    labels = g.input("labels", ["batch", 2], dtype="int32")
    g.set_outputs([g.cross_entropy_loss(logits, labels, reduction=reduction)])
    return g


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulation_counts_the_tokens_that_are_not_ignored(build, any_device, reduction):
    random = np.random.default_rng(1)
    x, labels = random.normal(size=(6, 2, 5)), random.integers(0, 3, (6, 2))
    labels.flat[[0, 1, 2, 4, 5, 6, 7]] = -100
    session = build(tagger(reduction), any_device, optimizer=gk.Optimizer.sgd(0.5).with_accumulation(3))
    before = parameters(session)
    for start in (0, 2, 4):
        assert_same(parameters(session), before)
        session.step({"x": x[start : start + 2], "labels": labels[start : start + 2]})
    rows, classes = x[labels >= 0], labels[labels >= 0]
    powers = np.exp(rows @ before["head.weight"] + before["head.bias"])
    slopes = (powers / powers.sum(1, keepdims=True) - np.eye(3)[classes]) / (5 if reduction == "mean" else 1)
    close(session.read_param("head.weight"), before["head.weight"] - 0.5 * rows.T @ slopes)


def test_accumulating_epochs_equal_the_larger_batch_with_short_ends(build, gpu_like, submissions):
    data, twin = samples(70), Twin()
    session = build(regression("batch"), gpu_like, optimizer=SGD.with_accumulation(4))
    trainer = gk.Trainer(session, gk.TrainConfig(log_interval=0))
    trainer.train(gk.DataLoader(data, batch_size=4), 2)
    for epoch in range(2):
        twin.epoch(data, 16, epoch, keep_last=True)
    twin.assert_matches(session)
    assert 0 < len(submissions) < 12


def test_turning_accumulation_on_and_off_keeps_adams_count(build, any_device):
    adam, batch = gk.Optimizer.adam(0.1), samples()
    plain, switched = (build(regression(), any_device, optimizer=adam) for _ in range(2))
    for group in (1, 3, 1):
        switched.set_optimizer(adam.with_accumulation(group))
        for _ in range(2):
            plain.step(batch)
            for _ in range(group):
                switched.step(batch)
    for name, value in parameters(plain).items():
        close(switched.read_param(name), value)


def test_a_checkpoint_keeps_a_half_made_group_and_the_schedules_step(build, any_device, tmp_path):
    optimizer = gk.Optimizer.adamw(0.1).with_accumulation(3).with_grad_clip(1).without_decay("out.b")
    first, second = build(regression(), any_device, optimizer=optimizer), build(regression(), any_device)
    for session in (first, second):
        session.set_schedule(gk.schedules.linear(5))
    for seed in range(4):
        first.step(samples(seed=seed))
    first.save_checkpoint(tmp_path / "half")
    second.load_checkpoint(tmp_path / "half")
    for session in (first, second):
        for seed in range(4, 9):
            session.step(samples(seed=seed))
    assert_same(parameters(second), parameters(first))


def test_kept_gradients_outlive_the_next_backward_and_average(build, device):
    session, twin = build(regression(), device), Twin()
    store, batches, kept = GradientStore(engine_of(session)), [samples(seed=n) for n in range(3)], []
    session.set_schedule(lambda step: 1 / (1 + step), step=1)
    for batch in batches:
        session.backward(batch)
        kept.append(store.keep())
    close(kept[0]["fc.w"], twin.gradients(batches[0])[1]["fc.w"])
    store.apply([*kept[:2], dict(kept[2])])
    twin.step({name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}, 0.005)
    twin.assert_matches(session)
    store.apply(kept[:1])
    twin.values = {name: value - 0.005 * kept[0][name] for name, value in twin.values.items()}
    for bad, message in (([], "at least one"), ([{"fc.w": kept[0]["fc.w"]}], "lack 'out.b'"), ([3], "int")):
        with pytest.raises(gk.InputError, match=message):
            store.apply(bad)
    twin.assert_matches(session)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD.with_grad_clip(0), "stop all learning"),
        (lambda: SGD.with_grad_clip(float("nan")), "gradient norm"),
        (lambda: SGD.with_accumulation(0), "batches"),
        (lambda: SGD.without_decay(["*.b"]), "patterns"),
        (lambda: SGD.without_decay("*.bais"), "matches no parameter"),
    ],
)
def test_bad_options_are_named(build, any_device, make, message):
    with pytest.raises(gk.InputError, match=message):
        build(regression(), any_device, optimizer=make())
