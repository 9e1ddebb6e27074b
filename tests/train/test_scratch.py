import weakref

import numpy as np

import gradkiln as gk
from gradkiln.train.engine.scratch import Scratch
from gradkiln.train.session import engine_of

WIDTH = 24
TABLE = np.linspace(-1, 1, WIDTH * WIDTH, dtype="float32").reshape(WIDTH, WIDTH)


def network():
    g = gk.Graph()
    x = g.tanh(g.input("x", ["batch", WIDTH]) @ g.constant(TABLE))
    y = g.tanh(gk.nn.Linear(g, "layer", WIDTH, WIDTH)(x)) @ g.constant(TABLE.T * 2)
    g.set_outputs([g.mean(y * y), y])
    return g


def rows(count):
    return np.random.default_rng(count).normal(size=(count, WIDTH)).astype("float32")


def needs(session):
    """The most that one plan needs, and what all hold in constants."""
    plans = [bound.plan for bound in engine_of(session).bound.values()]
    lasting = [sum(plan.arenas[n] for n in {plan.buffers[k].arena for k in plan.constants}) for plan in plans]
    return max(sum(plan.arenas) - own for plan, own in zip(plans, lasting, strict=True)) + sum(lasting)


def test_plans_take_turns_on_one_scratch_memory_and_keep_their_constants(device):
    session = gk.build_session(network(), device=device, optimizer=gk.Optimizer.sgd(0.001))
    for count in 7, 33, 7, 2, 33, 7:
        session.step({"x": rows(count)})
        weight, bias = (session.read_param(f"layer.{name}").astype("float64") for name in ("weight", "bias"))
        want = np.tanh(np.tanh(rows(3) @ TABLE.astype("float64")) @ weight + bias) @ TABLE.T * 2
        np.testing.assert_allclose(session.run({"x": rows(3)})[1], want, rtol=1e-3, atol=1e-4)
    assert len(engine_of(session).bound) == 4
    assert session.memory_summary().scratch == needs(session)


def test_outgrown_scratch_is_freed_first_and_the_epoch_keeps_its_steps(any_device, monkeypatch):
    session = gk.build_session(network(), device=any_device, optimizer=gk.Optimizer.sgd(0.0))
    sizes, blocks, arenas = (4, 4, 40, 4), [], Scratch.arenas

    def watched(*args):
        found = arenas(*args)
        blocks.append(weakref.ref(found[0]))
        assert {block() for block in blocks} - {None} == {found[0]}
        return found

    monkeypatch.setattr(Scratch, "arenas", watched)
    loader = gk.DataLoader.from_dataset(sizes, lambda some: {"x": rows(some[0])}, batch_size=1, shuffle=False)
    epoch = gk.Trainer(session).train_epoch(loader, 0)
    assert len(blocks) == 3 and blocks[0]() is None
    losses = [float(session.run({"x": rows(count)})[0]) for count in sizes]
    np.testing.assert_allclose(epoch.avg_loss, np.mean(losses), rtol=1e-5)
