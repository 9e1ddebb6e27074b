import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend import graph_info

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


def exported(path, **options):
    torch.onnx.export(Model().eval(), (IDS,), path, input_names=["ids"], verbose=False, **options)
    return path


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    pytest.importorskip("onnxscript")
    return exported(tmp_path_factory.mktemp("onnx") / "model.onnx", external_data=False)


def with_loss(path):
    g = gk.load_onnx(path)
    (y,) = g.outputs.values()
    g.set_outputs([g.mean(y * y), y])
    return g


def assert_trains_as_in_pytorch(g, device):
    model, session = Model(), gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        session.step({"ids": IDS})
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    np.testing.assert_allclose(session.run({"ids": IDS})[1], model(IDS).detach(), rtol=1e-4, atol=1e-5)


def test_merged_weights_train_apart_and_tied_ones_together(merged, any_device):
    g = with_loss(merged)
    assert {"first.weight", "second.weight", "second.bias", "gain", "b.bias"} < set(graph_info.trainable(g))
    assert_trains_as_in_pytorch(g, any_device)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_layer_that_the_older_exporter_saw_twice_stays_one(tmp_path, any_device):
    g = with_loss(exported(tmp_path / "model.onnx", dynamo=False))
    g.freeze("shift")
    assert_trains_as_in_pytorch(g, any_device)


def test_a_file_of_the_merged_weights_still_loads(merged, tmp_path, any_device):
    from safetensors.numpy import save_file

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
