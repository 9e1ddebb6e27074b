import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.provenance import provenance_of
from gradkiln.train.checkpoint import contents

torch, onnx = pytest.importorskip("torch"), pytest.importorskip("onnx")
nn = torch.nn
IDS = torch.tensor([[1, 5, 2], [7, 0, 3]])


class Model(nn.Module):
    """The norms and `gain` are equal, and so are `a` and `b`. `a` and `first` are called twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight, self.gain = self.table.weight, nn.Parameter(torch.ones(4))
        self.b.load_state_dict(self.a.state_dict())
        self.register_buffer("shift", torch.ones(4))

    def forward(self, ids):
        x = self.second(self.b(self.a(self.first(self.table(ids))).tanh())) * self.gain
        return self.head(self.a(self.first(x) + self.shift))


class Shared(nn.Module):
    """`a` and `b` share a weight, `c` and `d` a bias as well, and `e` and `f` are only equal."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4)
        self.a, self.b, self.c, self.d, self.e, self.f = (nn.Linear(4, 4) for _ in range(6))
        self.b.weight, self.d.weight, self.d.bias = self.a.weight, self.c.weight, self.c.bias
        self.f.load_state_dict(self.e.state_dict())

    def forward(self, ids):
        x = self.table(ids)
        for layer in (self.a, self.b, self.c, self.d, self.e, self.f):
            x = x + layer(x).tanh()
        return x


class Folded(nn.Module):
    """`wide` is too large for the exporter to merge its two transposes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.wide = nn.Embedding(9, 36), nn.Linear(36, 36)
        self.first, self.second, self.layer = nn.GroupNorm(3, 3), nn.GroupNorm(1, 3), nn.LayerNorm(3, 0.1)
        self.gain, self.places = nn.Parameter(torch.randn(36)), nn.Parameter(torch.randn(5, 36))
        self.token, self.log = nn.Parameter(torch.zeros(1, 1, 36)), nn.Parameter(torch.tensor(0.3))
        self.power, self.most = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("shift", torch.randn(36))

    def forward(self, ids):
        x = self.first(self.table(ids)) * self.gain.view(1, 1, 36) + self.places[:3]
        x = self.wide(self.second(self.wide(x)).tanh()) + self.shift.view(1, 1, 36)
        x = self.layer(x.mT).mT + x.sigmoid().clamp(max=self.most) ** self.power
        return torch.cat([self.token.expand(2, 1, 36), x], 1) * self.log.exp()


def exported(path, module=Model, **options):
    torch.onnx.export(module().eval(), (IDS,), path, input_names=["ids"], verbose=False, **options)
    return path


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    pytest.importorskip("onnxscript")
    return exported(tmp_path_factory.mktemp("onnx") / "model.onnx", external_data=False)


def with_loss(path, **options):
    g = gk.load_onnx(path, **options)
    (y,) = g.outputs.values()
    g.set_outputs([g.mean(y * y), y])
    return g


def assert_trains_as_in_pytorch(g, device, model=None):
    model, session = model or Model(), gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        session.step({"ids": IDS})
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(session.run({"ids": IDS})[1], model(IDS).detach(), rtol=1e-4, atol=1e-5)


def test_merged_weights_train_apart_and_tied_ones_together(merged, any_device):
    g = with_loss(merged)
    assert {"first.weight", "second.weight", "second.bias", "gain", "b.bias"} < set(
        parameter_info.trainable(g)
    )
    assert_trains_as_in_pytorch(g, any_device)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_layer_that_the_older_exporter_saw_twice_stays_one(tmp_path, any_device):
    g = with_loss(exported(tmp_path / "model.onnx", dynamo=False), tied=False)
    g.freeze("shift")
    assert_trains_as_in_pytorch(g, any_device)


def test_a_file_of_the_merged_weights_still_loads(merged, tmp_path, any_device):
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(merged).graph.initializer}
    g = with_loss(merged)
    save_file({name: stored[name] + 1 for name in g.parameters if name in stored}, tmp_path / "weights")
    session = gk.build_inference_session(g, device=any_device)
    session.load_checkpoint(tmp_path / "weights")
    assert session.read_param("second.weight").tolist() == [2] * 4


def test_without_the_exporters_notes_it_runs_but_does_not_train(merged, tmp_path, any_device):
    model = onnx.load(merged)
    for each in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input):
        each.ClearField("metadata_props")
    onnx.save(model, tmp_path / "bare.onnx")
    g = with_loss(tmp_path / "bare.onnx")
    with pytest.raises(gk.GraphError, match=r"does not tell whether .*'gain'.* optimize=False"):
        gk.build_session(g, device=any_device)
    got = gk.build_inference_session(g, device=any_device).run({"ids": IDS})[1]
    np.testing.assert_allclose(got, Model()(IDS).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("as_inputs", [False, True])
def test_the_older_exporters_equal_weights_need_a_word(as_inputs, tmp_path, any_device):
    path = exported(tmp_path / "model.onnx", Shared, dynamo=False, keep_initializers_as_inputs=as_inputs)
    weights = {node.name[1]: node.input[1] for node in onnx.load(path).graph.node if node.op_type == "MatMul"}
    with pytest.raises(gk.GraphError, match="tied=True") as refusal:
        gk.build_session(with_loss(path), device=any_device)
    assert [layer for layer, name in weights.items() if name in str(refusal.value)] == list("abef")
    with pytest.raises(gk.InputError, match="table"):
        gk.load_onnx(path, tied={"table": True})
    g = with_loss(path, tied={weights["b"]: True, weights["f"]: False})
    assert_trains_as_in_pytorch(g, any_device, Shared())

    apart = with_loss(path, tied=False)
    saved = {name: parameter_info.initial_value(apart, name, 0) for name in apart.parameters}
    save_file(saved | {weights["b"]: saved[weights["b"]] + 1}, tmp_path / "weights")
    with pytest.raises(gk.DataError, match=f"tied=.*{weights['b']}': False"):
        gk.build_inference_session(g, device=any_device).load_checkpoint(tmp_path / "weights")


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    pytest.importorskip("onnxscript")
    return exported(tmp_path_factory.mktemp("onnx") / "model.onnx", Folded, external_data=False)


def test_folded_parameters_train_or_are_refused(folded, any_device):
    g, model = with_loss(folded), Folded()
    with pytest.raises(gk.GraphError) as refusal:
        gk.build_session(g, device=any_device)
    refused = dict(re.findall(r"folded '(.*?)' into the constant '(.*?)'", str(refusal.value)))
    assert refused.keys() == {"token", "log"}
    for parameter, constant in refused.items():
        g.freeze(constant)
        model.get_parameter(parameter).requires_grad_(False)
    assert_trains_as_in_pytorch(g, any_device, model)


def test_a_fit_from_before_the_parting_resumes(folded, tmp_path, any_device):
    g = with_loss(folded)
    g.freeze("exp*")
    loader = gk.DataLoader({"ids": IDS.numpy()}, batch_size=2)

    def fit(epochs):
        builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer().num_epochs(epochs)
        return builder.build(g, gk.Optimizer.adam(0.01), device=any_device, ema_decay=0.5).fit(loader)

    fit(1)
    parted, fixed = provenance_of(g).parted, provenance_of(g).once_fixed
    assert (
        parted and provenance_of(g).once_constant and fixed - provenance_of(g).once_constant - parted.keys()
    )
    absent = parted.keys() | provenance_of(g).once_constant
    for path in tmp_path.rglob("*.safetensors"):
        tensors, header, _ = contents.read(path)
        names = [x for x in tensors if x not in absent and x.split(":")[-1] not in parted.keys() | fixed]
        earlier = {name: tensors[name] for name in {*names, *(fixed - absent)}}
        if header:
            header.trained = [name for name in header.trained if name in names]
        contents.write(contents.Checkpoint(earlier, header), path)
    (latest,) = tmp_path.rglob("step-*")
    before = load_file(latest)

    session = gk.build_session(g, device=any_device, optimizer=gk.Optimizer.adam(0.01), ema_decay=0.5)
    session.load_checkpoint(latest)
    session.save_checkpoint(tmp_path / "now")
    now = load_file(tmp_path / "now")
    assert sum(key.endswith(":layer.weight") for key in now) == 3
    for key, array in now.items():
        name = key.split(":")[-1]
        source = parted.get(name, name)
        merged = key.removesuffix(name) + source
        expected = 0 if "/state:" in key else before.get(source, parameter_info.initial_value(g, name, 0))
        np.testing.assert_array_equal(array, before.get(merged, expected), key)
    fit(2).save_checkpoint(tmp_path / "now")
    assert contents.read(tmp_path / "now").header.steps == 2
