import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis import graph_digest, parameter_info
from gradkiln.ir.state import slots

from support.operators import assert_close, evaluate, run_slots
from support.pretrained import GPT2, LLAMA, VOCABULARY, saved, saved_by_transformers

LENGTH = 13
TEXTS = [np.random.default_rng(n).integers(VOCABULARY, size=n) for n in (9, 2, 6, 14, 5, 3)]


def packed_batch():
    (batch,) = gk.DataLoader.packed(TEXTS, LENGTH, batch_size=3)
    return batch


def with_loss(g):
    positions, labels = (g.input(x, g.inputs["input_ids"].shape, "int32") for x in ("position_ids", "labels"))
    logits = gk.nn.packed(g, g.outputs["logits"], positions)
    g.set_outputs([g.cross_entropy_loss(logits, labels)])
    return g


def loss_of_each_alone(twin):
    torch = pytest.importorskip("torch")
    texts = [torch.tensor(text)[None] for text in TEXTS]
    loss = sum(twin(x, labels=x).loss * (x.shape[1] - 1) for x in texts) / sum(len(x) - 1 for x in TEXTS)
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (LLAMA | {"model_type": "mistral", "sliding_window": 3}, ()),
        (GPT2, (3, LENGTH)),
        ("gemma3_text", (3, "seq")),
        ("gemma2", (3, LENGTH)),
        ("mixtral", ()),
    ],
)
def test_the_loss_and_gradients_are_those_of_each_text_alone(model, sizes, tmp_path):
    transformers = pytest.importorskip("transformers")
    saved_by_transformers(tmp_path, model) if isinstance(model, str) else saved(tmp_path, model)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    g = with_loss(gk.load_pretrained(tmp_path, *sizes, dropout=False))
    got = run_slots(g, packed_batch(), wrt=parameter_info.trainable(g))
    assert got[slots.output(0)] == pytest.approx(loss_of_each_alone(twin), rel=1e-5)
    for name, parameter in twin.named_parameters():
        assert_close(got[slots.gradient(name)], parameter.grad, 2e-5, name)


def test_a_compiled_step_with_adapters_is_that_of_padded_rows(tmp_path, any_device):
    saved(tmp_path, LLAMA | {"num_hidden_layers": 1})
    g, plain = with_loss(gk.load_pretrained(tmp_path)), gk.load_pretrained(tmp_path)
    names = gk.nn.lora(g, ["k_proj", "down_proj"], 2, 4)
    gk.nn.lora(plain, ["k_proj", "down_proj"], 2, 4)
    labels = plain.input("labels", ["batch", "seq"], "int32")
    plain.set_outputs([plain.cross_entropy_loss(plain.outputs["logits"], labels)])
    rows = np.array([np.pad(x, (0, LENGTH + 1 - len(x)), constant_values=-100) for x in TEXTS])
    expected = run_slots(plain, {"input_ids": rows[:, :-1].clip(0), "labels": rows[:, 1:]}, wrt=names)
    with gk.build_session(g, device=any_device) as session:
        session.backward(packed_batch())
        assert session.read_loss() == pytest.approx(expected[slots.output(0)], rel=1e-5)
        for name in names:
            assert_close(session.read_param_grad(name), expected[slots.gradient(name)], 2e-5, name)


def test_attention_that_is_spelt_out_hides_the_other_texts_however_high_they_score():
    def model(length):
        g = gk.Graph()
        x = g.input("x", [1, length, 3])
        scores = g.matmul_bt(x, x) + g.constant(bias[:length, :length])
        g.set_outputs([g.dropout(g.softmax(scores), 0.5) @ x])
        return g

    rng = np.random.default_rng(0)
    bias, x = rng.normal(size=(5, 5)), rng.normal(size=(1, 5, 3)).astype("float32")
    x[:, :2] *= 1000
    g, alone = model(5), model(3)
    y = gk.nn.packed(g, g.outputs[0], g.input("positions", [1, 5], "int32"))
    wanted = [y, g.grad(g.sum_all(y[:, 2:]), g.inputs["x"])]
    got, gradient = evaluate(g, wanted, {"x": x, "positions": [[0, 1, 0, 1, 2]]}, training=False)
    assert_close(got[:, 2:], evaluate(alone, alone.outputs, {"x": x[:, 2:]}, training=False)[0], 1e-6, "y")
    assert not gradient[:, :2].any()


def test_texts_have_their_own_dropout_in_a_single_row(tmp_path):
    g = gk.load_pretrained(saved(tmp_path, GPT2), 1, 8)
    logits = gk.nn.packed(g, g.outputs["logits"], g.input("positions", [1, 8], "int32"))
    batch = {"input_ids": [[5, 6, 7, 8] * 2], "positions": [[0, 1, 2, 3] * 2]}
    (evaluated,), (trained,) = (evaluate(g, [logits], batch, training=x)[0] for x in (False, True))
    assert_close(evaluated[4:], evaluated[:4], 1e-6, "logits")
    assert abs(trained[4:] - trained[:4]).max() > 0.1


@pytest.mark.parametrize(
    ("mix", "words"),
    [
        (lambda g, x: g.cumsum(x, 1), "its cumsum may mix positions"),
        (lambda g, x: x[:, ::-1], "may mix positions"),
        (lambda g, x: x - g.mean(x, 0, keepdims=True), "its mean may mix"),
        (lambda g, x: g.matmul_bt(x, x), "its output compares positions"),
        (lambda g, x: g.matmul_bt(x, x) @ x, "its matmul may mix"),
        (lambda g, x: (g.softmax(g.matmul_bt(x, x)) + 1) @ x, "its matmul may mix"),
        (lambda g, x: g.softmax(g.matmul_bt(x, x)) @ g.constant(np.eye(4)), "its matmul may mix"),
        (lambda g, x: g.softmax(g.matmul_bt(x, x), (1, 2)) @ x, "its softmax may mix"),
        (lambda g, x: g.softmax(x, 1), "its softmax may mix"),
        (lambda g, x: g.transpose(x, (1, 0, 2)), "may mix"),
        (lambda g, x: x + g.input("shift", [1, 1, 4]), "does not start with the axes"),
        (lambda g, x: x * g.cumsum(g.random_uniform([4, 1]), 0), "share random numbers"),
    ],
)
def test_what_would_let_texts_meet_is_refused_and_changes_nothing(mix, words):
    g = gk.Graph()
    x, positions = g.input("x", [4, 4, 4]), g.input("positions", [4, 4], "int32")
    g.set_outputs([y := x + mix(g, x)])
    before = graph_digest.fingerprint(g)
    with pytest.raises(gk.GraphError, match=words):
        gk.nn.packed(g, y, positions)
    assert graph_digest.fingerprint(g) == before
