import numpy as np
import pytest

import gradkiln as gk

from support.train import Twin, assert_same, close, parameters, regression, samples, start_values

OPTIMIZERS = [
    ("sgd", "SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}, {}),
    ("adam", "Adam", {}, {}),
    ("adamw", "AdamW", {"beta1": 0.7, "beta2": 0.9, "epsilon": 0.01}, {"betas": (0.7, 0.9), "eps": 0.01}),
    ("rmsprop", "RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True}, {}),
    ("adagrad", "Adagrad", {"lr_decay": 0.1}, {}),
]


@pytest.mark.parametrize(("ours", "theirs", "keywords", "renamed"), OPTIMIZERS)
def test_optimizers_match_pytorch(build, any_device, ours, theirs, keywords, renamed):
    torch = pytest.importorskip("torch")
    session = build(regression(), any_device)
    session.set_optimizer(getattr(gk.Optimizer, ours)(0.05, **keywords))
    w, b = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in start_values().values())
    peer = getattr(torch.optim, theirs)([w, b], lr=0.05, **(renamed or keywords))
    for step in range(12):
        if step == 6:
            session.set_learning_rate(0.02)
            peer.param_groups[0]["lr"] = 0.02
        batch = samples(seed=step)
        session.step(batch)
        x, labels = (torch.tensor(array).double() for array in batch.values())
        peer.zero_grad()
        torch.nn.functional.mse_loss(x @ w + b, labels).backward()
        peer.step()
    close(session.read_param("fc.w"), w.detach())
    close(session.read_param("out.b"), b.detach())


@pytest.mark.parametrize(
    "make",
    [
        lambda: gk.Optimizer.sgd(-0.1),
        lambda: gk.Optimizer.sgd("0.1"),
        lambda: gk.Optimizer.sgd(0.1, nesterov=True),
        lambda: gk.Optimizer.adam(0.1, beta2=1),
        lambda: gk.Optimizer.adamw(float("inf")),
    ],
)
def test_bad_optimizers_are_refused(make):
    with pytest.raises(gk.InputError):
        make()


def test_moments_carry_over_within_a_kind_and_restart_across_kinds(build, any_device):
    adam, batch = gk.Optimizer.adam(0.05), samples()
    steady, reset, fresh = (build(regression(), any_device, optimizer=adam) for _ in range(3))
    for _ in range(3):
        steady.step(batch)
        reset.set_optimizer(adam)
        reset.step(batch)
    assert_same(parameters(reset), parameters(steady))
    reset.set_optimizer(gk.Optimizer.adamw(0.05))
    reset.set_optimizer(adam)
    for name, value in parameters(reset).items():
        fresh.set_parameter(name, value)
    for session in (reset, fresh):
        session.step(samples(seed=5))
    assert_same(parameters(reset), parameters(fresh))


def test_multipliers_scale_by_prefix_and_never_recompile(build, any_device):
    session, twin, batch = build(regression(), any_device), Twin(), samples()
    plan = session.plan()
    session.set_lr_multiplier("", 0)
    session.set_lr_multiplier("fc.", 3)
    session.set_optimizer(gk.Optimizer.sgd(0.1))
    session.step(batch)
    twin.step(batch, 0.1, {"fc.w": 3, "out.b": 0})
    twin.assert_matches(session)
    assert session.plan() is plan


@pytest.mark.parametrize("how", ["params", "freeze"])
def test_only_the_chosen_parameters_are_trained(build, any_device, how):
    g, twin, batch = regression(), Twin(), samples()
    if how == "freeze":
        g.freeze("out.*")
    session = build(g, any_device, params=["fc.*"] if how == "params" else None)
    session.step(batch)
    twin.step(batch, scale={"out.b": 0})
    twin.assert_matches(session)
    with pytest.raises(gk.InputError, match="not trained"):
        session.read_param_grad("out.b")


def test_tied_parameters_add_up_and_unreached_ones_are_left_alone(any_device):
    g = gk.Graph()
    w, other = g.parameter("w", [2], init=np.array([1.0, 3.0])), g.parameter("other", [2], init=np.ones(2))
    g.set_outputs({"first": g.sum_all(other), "second": g.sum_all(w * w + 5 * w)})
    optimizer = gk.Optimizer.sgd(0.5, weight_decay=1)
    session = gk.build_session(g, device=any_device, loss="second", optimizer=optimizer)
    g.set_outputs([g.sum_all(w)])
    session.backward()
    close(session.read_param_grad("w"), [7, 11])
    close(session.read_param_grad("other"), [0, 0])
    session.step()
    assert session.read_loss() == 30
    close(session.read_param("w"), [-3, -4])
    close(session.read_param("other"), [1, 1])


def test_a_gan_is_two_sessions_that_share(any_device):
    g = gk.Graph()
    shift, slope = (
        g.parameter("gen.shift", [1], init=np.zeros(1)),
        g.parameter("disc.w", [1], init=np.ones(1)),
    )
    real, fake = g.input("real", [4]), g.input("noise", [4]) + shift
    fooled = g.mean_all(g.softplus(-fake * slope))
    g.set_outputs({"d": g.mean_all(g.softplus(-real * slope) + g.softplus(fake * slope)), "g": fooled})
    sgd = gk.Optimizer.sgd(0.5)
    critic = gk.build_session(g, device=any_device, loss="d", params="disc.*", optimizer=sgd)
    generator = gk.build_session(g, loss="g", params="gen.*", optimizer=sgd, share=critic)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    random, s, w = np.random.default_rng(0), 0.0, 1.0
    for _ in range(5):
        real, noise = random.normal(2, 1, 4), random.normal(0, 1, 4)
        for session in (critic, generator):
            session.step({"real": real, "noise": noise})
        w -= 0.5 * np.mean(-real * sigmoid(-real * w) + (noise + s) * sigmoid((noise + s) * w))
        s -= 0.5 * np.mean(-w * sigmoid(-(noise + s) * w))
    close(critic.read_param("gen.shift"), [s])
    close(generator.read_param("disc.w"), [w])


def test_sharing_needs_equal_shapes(build, any_device):
    g = gk.Graph()
    g.set_outputs([g.sum_all(g.parameter("fc.w", [3, 5]))])
    with pytest.raises(gk.InputError, match=r"cannot share 'fc.w'.*\[3, 5\].*\[5, 3\]"):
        gk.build_session(g, share=build(regression(), any_device))


def test_ema_follows_the_weights_and_is_swapped_in(build, device):
    session = build(regression(init=False), device, ema_decay=0.75, optimizer=gk.Optimizer.sgd(0.1))
    other = build(regression(init=False), device, share=session)
    twin, average, batch = Twin(), Twin(), samples()
    for name, value in start_values().items():
        session.set_parameter(name, value)
    for _ in range(4):
        session.step(batch)
        twin.step(batch, 0.1)
        average.values = {name: 0.75 * old + 0.25 * twin.values[name] for name, old in average.values.items()}
    with pytest.raises(ZeroDivisionError), session.use_ema():
        average.assert_matches(other)
        close(session.run(batch, outputs=["pred"])[0], average.predict(batch["x"]))
        for call in (
            session.step,
            lambda: other.step(batch),
            lambda: other.set_parameter("out.b", [0, 0, 0]),
        ):
            with pytest.raises(gk.InputError, match="use_ema"):
                call()
        raise ZeroDivisionError
    twin.assert_matches(session)


def test_the_seed_decides_the_draws_and_evaluation_does_not_shift_them(build, any_device):
    def draws(seed, evaluate):
        g = gk.Graph()
        w = g.parameter("w", [8], init=lambda random, shape: random.normal(size=shape))
        noise = g.random_normal([8])
        g.set_outputs([g.sum_all(w * noise), noise])
        session = build(g, any_device, seed=seed)
        found, evaluated = [session.read_param("w")], []
        for _ in range(2):
            session.step()
            evaluated += session.run(outputs=[1]) if evaluate else []
            found.append(session.read_output(1))
        assert len({array.tobytes() for array in found + evaluated}) == len(found + evaluated)
        return np.array(found)

    np.testing.assert_array_equal(draws(1, False), draws(1, True))
    assert (draws(1, False) != draws(2, False)).all()
