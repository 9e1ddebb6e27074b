"""pad_to_multiple leaves a loss as it is, or is refused."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.session import engine_of

IDS, TARGETS = np.array([[1, 2, 3], [4, 5, 6]]), np.array([[7, 1, 2], [3, 3, 8]])
BATCH = {"ids": IDS, "targets": TARGETS, "mask": np.ones((2, 3), bool)}


def attended(g, z, **keywords):
    return g.attention(*[z[:, None]] * 3, **keywords)[:, 0]


def pooled(g, z, kept):
    kept = g.cast(kept, "float32")[..., None]
    return g.mean((g.sum(z * kept, 1) / g.sum(kept, 1)) ** 2)


def in_pairs(g, z):
    return g.reshape(z, (z.shape[0], -1, 20))


def graph(loss):
    g = gk.Graph()
    ids, targets = (g.input(name, ["b", "s"], "int32") for name in ("ids", "targets"))
    z = gk.nn.Embedding(g, "e", 10, 10)(ids)
    g.set_outputs([loss(g, z, ids, targets, g.input("mask", ["b", "s"], "bool"))])
    return g


def loader(multiple=8, batch=BATCH, **keywords):
    return gk.DataLoader.from_dataset(
        [0, 1], lambda _: batch, batch_size=2, pad_to_multiple=multiple, **keywords
    )


def padded(g, device, **keywords):
    engine = engine_of(gk.build_session(g, device=device))
    return loader(**keywords).padding.for_graph(engine, BATCH, True, None)


def entropy(g, z, ids, targets, mask):
    return g.cross_entropy_loss(z, targets)


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        (entropy, "targets", -100),
        (lambda g, z, i, t, m: g.cross_entropy_loss(z, t, ignore_index=9), "targets", 9),
        (lambda g, z, i, t, m: g.cross_entropy_loss(z[:, :-1], i[:, 1:], ignore_index=0), "ids", 0),
        (lambda g, z, i, t, m: g.cross_entropy_loss(attended(g, z, causal=True, dropout=0.1), t), "ids", 0),
        (lambda g, z, i, t, m: g.cross_entropy_loss(attended(g, z, mask=m[:, None, None]), t), "mask", False),
        (lambda g, z, i, t, m: pooled(g, z, ~g.equal(i, 9)), "ids", 9),
        (lambda g, z, i, t, m: pooled(g, z, t > -1), "targets", -100),
        (lambda g, z, i, t, m: g.sum(in_pairs(g, g.where(m[..., None], z, 0.0))), "mask", False),
    ],
)
def test_each_input_gets_what_the_graph_ignores(any_device, loss, name, value):
    assert padded(graph(loss), any_device)[name].tolist() == [
        [*row, *[value] * 5] for row in BATCH[name].tolist()
    ]


@pytest.mark.parametrize(
    "loss",
    [
        lambda g, z, i, t, m: g.mean(z * z),
        lambda g, z, i, t, m: g.sum(z[:, -1]),
        lambda g, z, i, t, m: g.mean(in_pairs(g, z)),
        lambda g, z, i, t, m: g.cross_entropy_loss(attended(g, z), t),
        lambda g, z, i, t, m: g.cross_entropy_loss(z, t, ignore_index=None),
        lambda g, z, i, t, m: g.cross_entropy_loss(z[:, :-1], i[:, 1:]),
        lambda g, z, i, t, m: g.mean(g.cross_entropy_loss(z, t, reduction="none")),
    ],
)
def test_a_graph_that_reads_the_padding_is_refused(any_device, loss):
    with pytest.raises(gk.DataError, match=r"would change the loss.*pad_values="):
        padded(graph(loss), any_device)


def test_a_value_that_the_graph_does_not_show_must_be_given_and_right(any_device):
    g = graph(lambda g, z, i, t, m: pooled(g, z, i < 9))
    assert padded(g, any_device, pad_values={"ids": 9})["ids"][0].tolist() == [1, 2, 3, 9, 9, 9, 9, 9]
    for values in (None, {"ids": 8}):
        with pytest.raises(gk.DataError, match="pad_values="):
            padded(g, any_device, pad_values=values)
    with pytest.raises(gk.InputError, match="did you mean 'ids'"):
        padded(g, any_device, pad_values={"idz": 9})


def test_a_large_batch_is_checked_on_positions_from_all_along_it(any_device):
    g = gk.Graph()
    ids, mask = g.input("ids", ["b", "s"], "int32"), g.input("mask", ["b", "s"])
    z = gk.nn.Linear(g, "head", 16, 8192)(gk.nn.Embedding(g, "e", 10, 16)(ids))
    g.set_outputs([g.sum(g.cross_entropy_loss(z, ids, reduction="none") * mask) / g.sum(mask)])
    batch = {"ids": np.ones((5, 1001), int), "mask": np.tile(np.arange(1001.0) > 900, (5, 1)) * 1.0}
    found = loader().padding.for_graph(engine_of(gk.build_session(g, device=any_device)), batch, True, None)
    assert found["mask"].shape == (5, 1008) and not found["mask"][:, 1001:].any()


def test_a_fit_its_validation_and_a_loop_of_ones_own_have_the_plain_loss(any_device):
    learner = gk.Learner(graph(entropy), gk.Optimizer.sgd(0), device=any_device)
    table = next(iter(learner.model().values())).astype("f8")[IDS]
    wanted = np.mean(
        np.log(np.exp(table).sum(-1)) - np.take_along_axis(table, TARGETS[..., None], -1)[..., 0]
    )
    session = learner.fit(loader(), loader(), epochs=1)
    (batch,), (epoch,) = loader(), learner.history()
    session.step(batch)
    losses = epoch.train["loss"], epoch.valid["loss"], session.read_loss(), session.run(batch)[0]
    np.testing.assert_allclose(losses, wanted, rtol=1e-5)


def test_an_imported_classifier_is_padded_with_its_own_id(any_device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 10, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 9)
    config = transformers.GPT2Config(
        **sizes, **ends, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
    )
    module, axes = transformers.GPT2ForSequenceClassification(config), {0: "batch", 1: "seq"}
    batch = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "labels": np.array([0, 1])}
    tensors = {name: torch.tensor(array) for name, array in batch.items()}
    g = gk.from_torch(
        module, tensors, named_sizes={"input_ids": axes, "attention_mask": axes, "labels": {0: "batch"}}
    )
    loss = gk.Trainer(gk.build_session(g, device=any_device)).train(loader(batch=batch), 1).final_loss()
    assert loss == pytest.approx(module(**tensors).loss.item(), rel=1e-4)
