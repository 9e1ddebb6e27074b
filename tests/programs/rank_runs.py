"""Runs that must come out the same on several ranks as in one process at so many times the batch size.

As a script, under mpiexec: `programs/rank_runs.py FOLDER DEVICE NAME...` writes each rank's results there.
The device `nccl` is one CUDA card that each rank takes for its own.
"""

import logging
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

import gradkiln as gk
from gradkiln.passes.distributed import buckets
from gradkiln.train.distributed import job, plans
from gradkiln.train.session import engine_of

from support import nccl

FEATURES, WIDTH, CLASSES, BATCH = 5, 13, 3, 4
RAGGED = (2, 3), (1, 5), (3, 7), (1, 2)
COMPILED = []


def samples(count, seed=0, ignored=0.4):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, FEATURES)).astype("f4")
    labels = np.where(random.random(count) < ignored, -100, x[:, :CLASSES].argmax(1))
    return {"x": x, "labels": labels.astype("i4")}


def model(batch="batch", loss="mean", dropout=0.0, normalise=False):
    g = gk.Graph()
    x, labels = g.input("x", [batch, FEATURES]), g.input("labels", [batch], dtype="int32")
    if normalise:
        running = (g.parameter(name, [FEATURES], init=1.0, trainable=False) for name in ("mean", "variance"))
        x = g.batch_norm(x, None, None, *running, momentum=0.25)
    hidden = g.tanh(gk.nn.Linear(g, "hidden", FEATURES, WIDTH)(x))
    hidden = g.dropout(hidden, dropout) if dropout else hidden
    logits = gk.nn.Linear(g, "head", WIDTH, CLASSES)(hidden)
    total = g.cross_entropy_loss(logits, labels, reduction="sum" if loss == "sum" else "mean")
    if loss == "terms":
        total = 0.5 * total + 0.1 * g.mean(hidden * hidden) + 0.01 * g.sum(g.parameters["head.weight"] ** 2)
    if loss == "sum":
        total = (
            total
            + 0.5 * g.cross_entropy_loss(logits, labels)
            + 0.01 * g.sum(g.parameters["head.weight"] ** 2)
        )
    g.set_outputs([total, logits, hidden])
    return g


def weights(session):
    return {name: session.read_param(name) for name in session.param_names()}


class Labelled:
    """A metric of the user's own: how many rows it has seen."""

    name = "rows"

    def statistics(self, outputs, batch):
        return len(batch["labels"])

    def value(self, totals):
        return totals[0]


def trainer(batch, device, folder):
    """Of 51 samples the last three go to rank 0. The others have none."""
    session = gk.build_session(model(), device=device, optimizer=gk.Optimizer.sgd(0.3, momentum=0.5))
    losses = gk.LossHistory()
    loader = gk.DataLoader(samples(51, ignored=0.3), batch_size=batch, seed=2)
    history = gk.Trainer(session, callbacks=[losses]).train(loader, 2)
    return weights(session) | {"losses": losses.losses, "epochs": history.epochs, "batches": len(loader)}


def own_loop(batch, device, folder):
    """A loss of several terms, in a loop over a loader of a batcher's batches."""
    data = samples(36, seed=1)
    loader = gk.DataLoader.from_dataset(
        range(36), lambda rows: {name: array[rows] for name, array in data.items()}, batch_size=batch
    )
    learner = gk.Learner(model(loss="terms"), gk.Optimizer.sgd(0.3), device=device)
    losses = []
    for each in loader:
        learner.step(each)
        losses.append(learner.session().read_loss())
    return learner.model() | {"losses": losses}


def gradients(batch, device, folder):
    """With Adam. All of rank 0's labels are ignored. The update by them is then sharded."""
    ranks = job.current()
    data = samples(batch * ranks.size, seed=3, ignored=0.2)
    data["labels"][:BATCH] = -100
    learner = gk.Learner(model(), gk.Optimizer.adam(0.01), device=device)
    learner.grad_sharded()
    result = learner.train_step({name: array[ranks.rank * batch :][:batch] for name, array in data.items()})
    learner.optimizer_step(result.grads)
    found = {f"gradient {name}": array for name, array in result.grads.items()}
    return found | learner.model() | learner.optim_record().state | {"loss": result.loss}


def fit(batch, device, folder):
    """Clipping, accumulation, a schedule, an average, metrics, validation and early stopping."""
    optimizer = (
        gk.Optimizer.sgd(0.9, momentum=0.9, weight_decay=0.01).with_grad_clip(0.3).with_accumulation(2)
    )
    builder = gk.LearnerBuilder(folder).with_file_checkpointer().num_epochs(9).early_stopping(patience=1)
    for metric in (gk.AccuracyMetric(), Labelled()):
        builder.metric_train_numeric(metric).metric_valid_numeric(metric)
    learner = builder.build(model(), optimizer, gk.schedules.cosine(40), device=device, ema_decay=0.8)
    assert learner.grad_sharded() == (job.current().size > 1)
    # Validation's batches are the same on any number of ranks.
    valid = gk.DataLoader(samples(3 * BATCH, seed=5, ignored=0), batch_size=BATCH, shuffle=False)
    learner.fit(gk.DataLoader(samples(5 * 4 * BATCH + BATCH, seed=4, ignored=0.2), batch_size=batch), valid)
    history = [[record.step, *record.columns().values()] for record in learner.history()]
    return learner.model() | learner.optim_record().state | {"history": history}


def mixing(batch, device, folder):
    """Rules that mix a tensor's elements beside one that does not, sharded, saved and resumed."""

    def trust(g, weight, gradient, state, numbers):
        mean = 0.5 * state["mean"] + gradient
        return weight - numbers.lr * mean / g.sqrt(g.sum(mean * mean)), {"mean": mean}

    def start():
        optimizer = gk.Optimizer.adam(0.01).with_group(gk.Optimizer.muon(0.02), "hidden.weight")
        optimizer = optimizer.with_group(gk.Optimizer.from_rule(trust, 0.05, ["mean"]), "head.*")
        optimizer = optimizer.with_grad_clip(0.3).with_accumulation(2)
        learner = gk.Learner(model(), optimizer, device=device, ema_decay=0.8)
        learner.grad_sharded()
        return learner

    learner, ranks = start(), job.current()
    for step in range(6):
        data = samples(batch * ranks.size, seed=step)
        learner.step({name: array[ranks.rank * batch :][:batch] for name, array in data.items()})
        if step == 2:
            learner.session().save_checkpoint(folder / "saved")
            learner = start()
            learner.session().load_checkpoint(folder / "saved")
    return learner.model() | learner.optim_record().state


def summed(batch, device, folder):
    """A sum beside other terms, and a fixed batch size, which drops the samples that fill no whole step."""
    session = gk.build_session(model(batch, "sum"), device=device, optimizer=gk.Optimizer.sgd(0.02))
    history = gk.Trainer(session).train(gk.DataLoader(samples(53), batch_size=batch), 2)
    return weights(session) | {"epochs": history.epochs}


def guarded(batch, device, folder):
    """A clamped count and a penalty, accumulated. The first and the last step have no labels on any rank."""
    g, ranks = gk.Graph(), job.current()
    w, x, mask = g.parameter("w", [], 1.0), g.input("x", ["batch"]), g.input("mask", ["batch"])
    g.set_outputs([g.sum(w * x * mask) / g.clip(g.sum(mask), min=1) + 0.25 * w * w])
    learner = gk.Learner(g, gk.Optimizer.sgd(1).with_accumulation(3), device=device)
    data = {"x": np.arange(3.0 * batch * ranks.size), "mask": np.zeros(3 * batch * ranks.size)}
    data["mask"][batch * ranks.size :][: batch + 1] = 1
    learner.fit(gk.DataLoader(data, batch_size=batch, shuffle=False), epochs=1)
    found = learner.model() | {"loss": learner.history()[0].train["loss"]}
    try:
        learner.optimizer_step({"w": np.float32(ranks.rank)})
    except gk.InputError as error:
        found["refusal"] = str(error)
    return found


def apart(batch, device, folder):
    """What one process cannot be compared with: weights, masks and statistics that start out different."""
    rank = job.current().rank
    session = gk.build_session(
        model(batch, dropout=0.5, normalise=True), device=device, optimizer=gk.Optimizer.sgd(0.0)
    )
    session.set_parameter("head.bias", np.full(CLASSES, 1.0 + rank))
    data = samples(batch, seed=rank, ignored=0)
    session.step(data)
    found = weights(session) | {"x": data["x"], "kept": session.read_output(2) != 0}
    if rank == 0:
        session.save_checkpoint(folder / "alone.safetensors")
    job.current().meet("between two saves")
    session.save_checkpoint(folder / "session.safetensors")
    found["files"] = sorted(path.name for path in folder.iterdir())
    masks = []
    for _ in range(2):
        session.load_checkpoint(folder / "session.safetensors")
        session.step(data)
        masks.append(session.read_output(2) != 0)
    if rank == 0:
        session.set_parameter("hidden.bias", np.full(WIDTH, 7.0))
    session.step()
    found |= {"later": masks, "edited": session.read_param("hidden.bias")}
    nearly = samples(16 * batch, seed=0, ignored=0)
    nearly["x"] = nearly["x"] * (1 + 2e-7 * rank)
    gk.Trainer(session).train(gk.DataLoader(nearly, batch_size=batch), 1)
    try:
        gk.Trainer(session).train(
            gk.DataLoader(samples(16 * batch, seed=rank, ignored=0), batch_size=batch), 1
        )
    except gk.InputError as error:
        found["other data"] = str(error)
    session.set_learning_rate(0.5 * rank)
    try:
        session.step()
    except gk.InputError as error:
        found["refusal"] = str(error)
    return found


def stored(batch, device, folder):
    """Each rank draws other frozen weights, and loads checkpoints of the leader's before any step."""

    def start():
        g = model(batch)
        g.freeze("hidden.*", "nf4")
        g.freeze("head.weight", "bf16")
        return gk.build_session(g, device=device, seed=job.current().rank)

    session = start()
    session.step(samples(batch))
    found = {"saved": np.concatenate(list(weights(session).values()), None)}
    for name, frozen in ("whole", True), ("unfrozen", False):
        session.save_checkpoint(folder / name, frozen=frozen)
        (later := start()).load_checkpoint(folder / name)
        found[name] = np.concatenate(list(weights(later).values()), None)
    return found


def overflow(batch, device, folder):
    """In fp16, sharded. The second step overflows on the last rank alone, and only in rank 0's shard."""
    ranks = job.current()
    g = gk.Graph()
    product = g.input("x", [batch, 4096]) @ g.parameter("w", [4096, 1], init=0.0)
    g.set_outputs([g.mean(product + g.parameter("b", [], init=0.0))])
    learner = gk.Learner(g, gk.Optimizer.adam(0.01), device=device, precision="fp16")
    before = _optimizer_bytes(learner)
    learner.grad_sharded()
    found = {"bytes": [before, _optimizer_bytes(learner)]}
    for step in range(3):
        x = np.ones((batch, 4096), "f4")
        x[0, 0] = 1e9 if step == 1 and ranks.rank == ranks.size - 1 else 1
        learner.step({"x": x})
        found[f"w{step}"] = np.append(*learner.model().values())
    return found | {"scale": learner.optim_record()._header.loss_scale}


def _optimizer_bytes(learner):
    state = engine_of(learner.session()).state
    return sum(state.memory[slot].nbytes for slot in state.moment_types())


def refusals(batch, device, folder):
    rank, found = job.current().rank, {}

    def refused(name, action):
        try:
            action()
        except gk.GradkilnError as error:
            found[name] = f"{type(error).__name__}: {error}"

    def learner(graph=None, lr=0.1, builder=None):
        return (builder or gk.LearnerBuilder()).build(graph or model(), gk.Optimizer.sgd(lr), device=device)

    def loader(**keywords):
        return gk.DataLoader(samples(40), **{"batch_size": batch} | keywords)

    refused("graph", lambda: learner(model(normalise=rank == 1)))
    refused("rate", lambda: learner(lr=0.1 + rank))
    refused("order", lambda: learner().fit(loader(seed=rank)))
    refused("epochs", lambda: gk.Trainer(learner().session()).train(loader(), 1 + rank))
    refused("few", lambda: learner(model(32)).fit(loader(batch_size=32)))
    refused("devices", lambda: gk.LearnerBuilder().devices(["cpu"] * 7).build(model(), gk.Optimizer.sgd(0.1)))
    refused("checkpoint", lambda: learner().session().load_checkpoint(folder / "absent"))
    refused("saving", lambda: learner().session().save_checkpoint(Path(__file__, "under a file")))
    sharded = gk.Learner(model(), gk.Optimizer.adam(0.1), device=device)
    sharded.grad_sharded()
    sharded.session().save_checkpoint(folder / "shards")
    refused("shards", lambda: sharded.session().save_checkpoint(Path(__file__, "under a file")))
    sharded.session().set_parameter("head.bias", sharded.model()["head.bias"] * np.nan)
    refused("broken", lambda: sharded.session().save_checkpoint(folder / "shards"))
    sharded.session().load_checkpoint(folder / "shards")
    return found


def process(batch, device, folder):
    if not (child := os.fork()):
        os._exit(job.current().size)
    forked = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    program = "import sys, gradkiln; print(1 + ('mpi4py' in sys.modules))"
    started = int(subprocess.check_output([sys.executable, "-c", program], close_fds=False))
    return {"compiled": COMPILED, "threads": os.environ["GRADKILN_THREADS"], "children": [forked, started]}


def ragged(batch, device, folder):
    """Each rank's rows are a number of texts of a length of its own, so that its plans are its own too."""
    ranks, g = job.current(), gk.Graph()
    x, labels = g.input("x", ["texts", "seq", FEATURES]), g.input("labels", ["texts", "seq"], dtype="int32")
    hidden = g.tanh(gk.nn.Linear(g, "hidden", FEATURES, WIDTH)(x))
    g.set_outputs([g.cross_entropy_loss(gk.nn.Linear(g, "head", WIDTH, CLASSES)(hidden), labels)])
    bounds, losses = {"texts": 3, "seq": [5, 9]}, []
    session = gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(0.3), bounds=bounds)
    for step in range(len(RAGGED)):
        shape, data = ragged_samples(step, ranks.rank)
        session.step({name: array.reshape(shape + array.shape[1:]) for name, array in data.items()})
        losses.append(session.read_loss())
    return weights(session) | {"losses": losses}


def ragged_samples(step, rank):
    shape = RAGGED[(step + rank) % len(RAGGED)]
    return shape, samples(shape[0] * shape[1], seed=(step, rank), ignored=0.2)


def stood_in(batch, device, folder):
    """The trainer and the sharded fit again, with NCCL's calls checked and carried out on the CPU."""
    with nccl.cpu_as_card() as library:
        found = {f"trainer {name}": each for name, each in trainer(batch, device, folder).items()}
        found["streams"] = library.streams[:]
        return found | {f"fit {name}": each for name, each in fit(batch, device, folder).items()}


def _note_compiles():
    once = plans.compiled_once

    def noting(ranks, identity, compile):
        return once(
            ranks, identity, lambda: COMPILED.append(zlib.crc32(repr(identity).encode())) or compile()
        )

    plans.compiled_once = noting


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format=f"rank {job.current().rank}: %(message)s")
    logging.getLogger("gradkiln").setLevel(logging.INFO)
    _note_compiles()
    # Small enough that these models fill several.
    buckets.BUCKET_BYTES = 1024
    results, devices, *names = sys.argv[1:]
    own = devices.split(",")[job.current().rank % len(devices.split(","))]
    if own == "nccl":
        own = "cuda:0"
        nccl.disguise_as_machines()
    for name in names:
        np.savez(
            Path(results, f"{name}-{job.current().rank}.npz"),
            **globals()[name](BATCH, own, Path(results, name)),
        )
