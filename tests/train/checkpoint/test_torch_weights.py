import dataclasses

import numpy as np
import pytest
from safetensors.numpy import save_file as save_arrays

import gradkiln as gk
from gradkiln.deploy.module.archive import read_module, write_module

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
nn = torch.nn
IDS, MARK = torch.tensor([3, 0, 5]), {"format": "pt"}


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.norm, self.head = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight
        self.norm.running_mean.normal_()
        self.norm.num_batches_tracked += seed
        self.register_buffer("order", torch.tensor([2, 0, 3, 1]))
        self.register_buffer("mask", torch.tensor([0.0] * 6 + [-1e4]))
        self.eval()

    def forward(self, ids):
        return self.head(self.norm(self.table(ids))[:, self.order]) + self.mask


def copies(model):
    return {name: x.clone() for name, x in model.state_dict().items()}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    session = gk.build_inference_session(gk.from_torch(Tied(0), IDS), device="cpu")
    path = tmp_path_factory.mktemp("module") / "model.gkm"
    gk.export(session, path, sizes={"batch": [3]})
    return session, path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("whole", [False, True])
def test_a_modules_own_file_loads_into_its_import(imported, tmp_path, dtype, whole):
    (session, module), model, path = imported, Tied(1 + whole).to(dtype), tmp_path / "weights"
    if whole:
        safetensors_torch.save_file(copies(model), path, MARK)
    else:
        safetensors_torch.save_model(model, path)
    session.load_checkpoint(path)
    want = model.float()(IDS).detach()[:, :6]
    for runner in (session, gk.load(module, weights=path)):
        np.testing.assert_allclose(runner.run({"ids": IDS})[0][:, :6], want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "message"), [("order", "compiled the buffer"), ("head.weight", "ties")])
def test_values_that_the_import_cannot_take_are_refused(imported, tmp_path, name, message):
    tensors = copies(Tied(1))
    safetensors_torch.save_file(tensors | {name: tensors[name].flip(0)}, tmp_path / "weights")
    with pytest.raises(gk.DataError, match=message):
        imported[0].load_checkpoint(tmp_path / "weights")


def test_the_mark_decides_how_a_linear_weight_lies(tmp_path):
    torch.manual_seed(0)
    model, x, path = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)), torch.randn(2, 4), tmp_path / "weights"
    g = gk.Graph()
    g.set_outputs([gk.nn.Linear(g, "1", 4, 3)(gk.nn.Linear(g, "0", 4, 4)(g.input("x", [2, 4])))])
    session = gk.build_inference_session(g, device="cpu")
    gk.export(session, tmp_path / "module")
    ours = {name: np.ascontiguousarray(x.numpy().T) for name, x in model.state_dict().items()}
    for save in (
        lambda: save_arrays(ours, path),
        lambda: safetensors_torch.save_file(copies(model), path, MARK),
    ):
        save()
        session.set_parameter("0.weight", np.zeros((4, 4)))
        session.load_checkpoint(path)
        for runner in (session, gk.load(tmp_path / "module", weights=path)):
            np.testing.assert_allclose(runner.run({"x": x})[0], model(x).detach(), rtol=1e-5, atol=1e-6)

    contents, values = read_module(tmp_path / "module")
    write_module(tmp_path / "older", dataclasses.replace(contents, torch_names=None), values)
    with pytest.raises(gk.DataError, match="export the module again"):
        gk.load(tmp_path / "older", weights=path)
    save_arrays(ours, path, MARK)
    with pytest.raises(gk.DataError, match=r"'0\.weight' could lie either way"):
        session.load_checkpoint(path)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[1:, ::2]])
def test_a_checkpoint_with_shared_weights_apart_loses_nothing(view, tmp_path):
    module = nn.Linear(3, 3)
    module.other = nn.Parameter(view(module.weight.detach()))
    module.register_forward_hook(lambda m, given, y: y.sum() * m.other.sum())

    def built():
        g = gk.from_torch(module, torch.ones(3), named_sizes={})
        return gk.build_session(g, optimizer=gk.Optimizer.adam(0.1), device="cpu")

    tied = built()
    module.other = nn.Parameter(module.other.detach().clone())
    apart = built()
    apart.set_parameter("bias", np.full(3, 7.0))
    apart.save_checkpoint(tmp_path / "equal")
    tied.load_checkpoint(tmp_path / "equal")
    assert tied.read_param("bias").tolist() == [7] * 3
    apart.step({"input": np.ones(3)})
    apart.set_parameter("other", apart.read_param("other") + 1)
    apart.save_checkpoint(tmp_path / "apart")
    with pytest.raises(gk.DataError, match=r"'other' apart from 'weight'.*clone\(\)"):
        tied.load_checkpoint(tmp_path / "apart")
