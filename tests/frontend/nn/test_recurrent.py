"""Recurrent layers, declared and imported, against PyTorch and ONNX's reference."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis.losses.loss_terms import loss_terms
from gradkiln.frontend.analysis.rows.independent_rows import batch_axes

torch = pytest.importorskip("torch")

from support.importers import (
    Lambda,
    assert_evaluates_alike,
    assert_trains_alike,
    evaluated,
    exported,
    randomised,
)
from support.onnx_models import assert_as_defined, model_of, normal, saved_and_loaded

nn = torch.nn


def flat(layer):
    def forward(m, x, *state):
        outputs, last = m.rnn(x, (state if len(state) == 2 else state[0]) if state else None)
        return outputs, *(last if isinstance(last, tuple) else [last])

    return randomised(Lambda(forward, rnn=layer))


def draws(*shapes):
    return [torch.from_numpy(normal(*shape)) for shape in shapes]


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize(("ours", "theirs", "states"), [(gk.nn.Lstm, nn.LSTM, 2), (gk.nn.Gru, nn.GRU, 1)])
def test_the_layers_are_pytorchs(ours, theirs, states, length):
    module = flat(theirs(5, 7, 2, batch_first=True, bidirectional=True))
    inputs = draws((3, length, 5), *[(4, 3, 7)] * states)
    g = gk.Graph()
    x, *state = (g.input(f"x{n}", each.shape) for n, each in enumerate(inputs))
    outputs, last = ours(g, "rnn", 5, 7, 2, bidirectional=True)(x, state if states == 2 else state[0])
    g.set_outputs([outputs, *(last if states == 2 else [last])])
    g._initial |= {name: x.detach().numpy() for name, x in module.named_parameters()}
    assert_evaluates_alike(g, module, inputs)
    assert_trains_alike(g, module, inputs)


def test_an_lstm_on_tensor_cores_agrees_with_pytorch(need):
    torch.manual_seed(0)
    device, module = need("cuda"), Lambda(lambda m, x: m.rnn(x)[0].square().mean(), rnn=nn.LSTM(64, 128))
    (x,) = draws((3, 64, 64))
    session = gk.build_session(gk.from_torch(module, x, named_sizes={}), device=device, precision="bf16")
    session.backward({"inputs.0": x.numpy()})
    module(x).backward()
    for name, weight in module.named_parameters():
        error = np.linalg.norm(session.read_param_grad(name) - weight.grad.numpy())
        assert error < 0.02 * weight.grad.norm(), name


def test_a_state_of_another_shape_is_refused():
    g = gk.Graph()
    with pytest.raises(gk.ShapeError, match=r"Gru 'rnn' needs each state to be .*\[1, 3, 7\]"):
        gk.nn.Gru(g, "rnn", 5, 7)(g.input("x", [3, 4, 5]), g.input("h", [3, 7]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(5, 7, bias=False),
        lambda: nn.RNN(5, 7, 2, nonlinearity="relu", batch_first=True),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_pytorchs_layers_become_scans_of_any_length(make):
    module = flat(make())
    axes = {"inputs.0": {0: "first", 1: "second"}}
    g = gk.from_torch(module, draws((3, 4, 5)), named_sizes=axes)
    assert "scan" in {node._operator for node in g._nodes}
    assert_evaluates_alike(g, module, draws((1, 1, 5)))
    assert_trains_alike(g, module, draws((2, 9, 5)))


@pytest.mark.parametrize(("batch_first", "shape"), [(False, "(4, 3, 7)"), (True, "(batch, 3, 7)")])
def test_time_is_not_taken_for_the_batch(batch_first, shape):
    g = gk.from_torch(flat(nn.GRU(5, 7, batch_first=batch_first)), draws((4, 3, 5)))
    assert str(g.outputs[0].shape) == shape


def test_the_last_states_keep_their_rows_apart():
    g = gk.from_torch(flat(nn.GRU(5, 7, 2, batch_first=True)), draws((4, 3, 5)))
    (x,) = (node for node in g._nodes if node._op == "input")
    assert batch_axes(g, g.outputs, x.shape[0], {x: 0}) == [0, 1]


def test_a_packed_sequence_is_refused():
    packed = Lambda(
        lambda m, x: m.rnn(nn.utils.rnn.PackedSequence(x, torch.tensor([2, 1])))[1], rnn=nn.GRU(5, 7)
    )
    with pytest.raises(gk.GraphError, match=r"packed sequence|depends on a tensor"):
        gk.from_torch(packed, draws((3, 5)))
    packed.function = lambda m, x: m.rnn(nn.utils.rnn.pack_padded_sequence(x, [2, 1]))[1]
    with pytest.raises(gk.GraphError, match="packed sequence"):
        gk.from_torch(packed, draws((2, 2, 5)))


@pytest.mark.parametrize("reverse", [False, True])
def test_pytorchs_scan_is_a_scan(reverse):
    from torch._higher_order_ops.scan import scan

    def forward(m, x, loop=scan):
        def body(carry, row):
            h = torch.tanh(m.mix(carry["h"]) + row)
            return {"h": h, "n": carry["n"] + 1}, h * carry["n"]

        start = {"h": torch.zeros_like(x[:, 0]), "n": torch.ones((), dtype=torch.int64)}
        last, every = loop(body, start, x, dim=1, reverse=reverse)
        return last["h"], every

    def unrolled(body, carry, x, dim, reverse):
        rows = {}
        for n in range(x.shape[dim])[:: -1 if reverse else 1]:
            carry, rows[n] = body(carry, x.select(dim, n))
        return carry, torch.stack([rows[n] for n in sorted(rows)], trips_axis)

    module, inputs = randomised(Lambda(forward, mix=nn.Linear(5, 5))), draws((3, 4, 5))
    g = gk.from_torch(module, inputs)
    assert sum(node._op == "tanh" for node in g._nodes) == 1
    # PyTorch 2.11 leaves the trips first.
    trips_axis = list(g.outputs[1].shape).index(4)
    module.function = lambda m, x: forward(m, x, unrolled)
    assert_trains_alike(g, module, inputs)


def test_a_body_that_writes_outside_itself_is_refused():
    from torch._higher_order_ops.scan import scan

    def forward(m, x):
        total = x.new_zeros(5)

        def body(carry, row):
            (total if m.outside else total.clone())[:2].add_(1)
            return carry + row * total, carry * 2

        return scan(body, x[0].clone(), x)

    gk.from_torch(Lambda(forward, outside=False), draws((3, 5)))
    with pytest.raises(gk.GraphError, match="writes in place to a tensor that it did not make"):
        gk.from_torch(Lambda(forward, outside=True), draws((3, 5)))


def test_torch_compile_saves_a_loops_stacks_for_its_backward_pass(need):
    need("cpu")
    module, (x,) = randomised(Lambda(lambda m, x: m.rnn(x)[0].sum(), rnn=nn.RNN(2, 3))), draws((4, 1, 2))
    with torch._dynamo.config.patch(allow_rnn=True):
        ours = torch.autograd.grad(torch.compile(module, backend="gradkiln")(x), module.parameters())
    torch.testing.assert_close(ours, torch.autograd.grad(module(x), module.parameters()))


def test_accumulated_batches_count_by_their_rows():
    def terms(batch):
        g = gk.Graph()
        outputs, _ = gk.nn.Gru(g, "rnn", 2, 3)(g.input("x", [batch, 4, 2]))
        g.set_outputs([g.mean(outputs * outputs)])
        return loss_terms(g, g.outputs[0], set(g.parameters), accumulates=True)

    assert [list(terms(batch).uses.values()) for batch in (6, "batch")] == [["mean"]] * 2


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("RNN", 1, "")],
)
def test_onnx_layers_are_as_defined(op, gates, attributes, tmp_path):
    model = model_of(
        f"""(float[4, 3, 5] x, float[1, 3, 7] h) => (float[4, 1, 3, 7] y, float[1, 3, 7] last) {{
            y, last = {op}<hidden_size=7{attributes}>(x, w, r, b, "", h) }}""",
        w=normal(1, 7 * gates, 5),
        r=normal(1, 7 * gates, 7),
        b=normal(1, 14 * gates),
    )
    assert_as_defined(saved_and_loaded(model, tmp_path), model, x=normal(4, 3, 5), h=normal(1, 3, 7))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_onnx_layers_of_both_directions_stop_at_each_rows_length(kind, tmp_path):
    def forward(m, x, lengths):
        outputs, last = m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return nn.utils.rnn.pad_packed_sequence(outputs)[0], last[-1]

    module = randomised(Lambda(forward, rnn=kind(5, 7, bidirectional=True)))
    inputs = (*draws((4, 3, 5)), torch.tensor([4, 2, 1]))
    g = gk.load_onnx(exported(module, inputs, tmp_path / "m.onnx", dynamo=False))
    for ours, theirs in zip(evaluated(g, inputs), module(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


def test_onnxs_scan_follows_its_axes_and_directions(tmp_path):
    w, start, x = normal(3, 3), normal(2, 3), normal(2, 5, 3)
    model = model_of(
        """(float[2, 3] start, float[2, 5, 3] x) => (float[2, 3] last, float[2, 3, 5] every) {
            last, every = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1], body=step (float[2, 3] h, float[2, 3] row) => (new, out) {
                    mixed = MatMul(h, w)
                    new = Add(mixed, row)
                    out = Tanh(new) }>(start, x) }""",
        w=w,
    )
    h, rows = start.astype("float64"), []
    for row in x.swapaxes(0, 1)[::-1]:
        rows.append(np.tanh(h := h @ w + row))
    last, every = evaluated(saved_and_loaded(model, tmp_path), [start, x])
    np.testing.assert_allclose(last, h)
    np.testing.assert_allclose(every, np.stack(rows, -1))


def scanned(x, weight, check=False):
    from torch._higher_order_ops.scan import scan

    def body(carry, row):
        if check:
            assert (row < 100).all(), "a row is too large"
        h = torch.tanh(carry[0] @ weight + row)
        return (carry[1].clone(), h), carry[0] * 2

    return scan(body, (x.new_zeros(3), x.new_ones(3)), x)


def test_torch_compile_takes_pytorchs_scan(need):
    need("cpu")
    x, weight = (each.requires_grad_() for each in draws((5, 3), (3, 3)))
    (first, _), every = torch.compile(scanned, backend="gradkiln", fullgraph=True)(x, weight)
    carry, rows = (torch.zeros(3), torch.ones(3)), []
    for row in x:
        rows.append(carry[0] * 2)
        carry = carry[1], torch.tanh(carry[0] @ weight + row)
    torch.testing.assert_close((first, every), (carry[0], torch.stack(rows)))
    ours, theirs = (y.sum() + z.square().sum() for y, z in ((first, every), (carry[0], torch.stack(rows))))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (x, weight)) for loss in (ours, theirs)))


def test_an_assert_in_a_body_holds_on_every_trip(need):
    (x,), module = draws((4, 3)), Lambda(lambda m, x: scanned(x, m.mix.weight, True)[1], mix=nn.Linear(3, 3))
    session = gk.build_inference_session(gk.from_torch(module, x, named_sizes={}), device=need("cpu"))
    session.run({"inputs.0": x.numpy()})
    x[2, 1] = 100
    with pytest.raises(gk.InputError, match="a row is too large"):
        session.run({"inputs.0": x.numpy()})


def test_one_plan_serves_several_lengths_and_batches(need):
    module = flat(nn.LSTM(5, 7, batch_first=True, bidirectional=True))
    loss = Lambda(lambda m, x: sum(y.sin().sum() for y in m.inner(x)), inner=module)
    g = gk.from_torch(loss, draws((3, 4, 5)), named_sizes={"inputs.0": {0: "batch", 1: "seq"}})
    session, report = gk.build_session_with_report(g, device=need("cpu"), bounds={"batch": 4, "seq": 8})
    for x in draws((3, 5, 5), (4, 8, 5), (1, 1, 5)):
        session.backward({"inputs.0": x.numpy()})
        for (name, _), exact in zip(
            loss.named_parameters(), torch.autograd.grad(loss(x), loss.parameters()), strict=True
        ):
            np.testing.assert_allclose(session.read_param_grad(name), exact, rtol=1e-4, atol=1e-5)
    assert not report.exact_sizes
