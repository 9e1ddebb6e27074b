"""Small integers, bools and int64 come in and go out as they are, wherever a model runs."""

import ctypes
import shutil

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(200, 1)

    def forward(self, ids, levels, keys, flags):
        found = self.table(ids.long())[..., 0] * (keys % 7) * flags
        return found, ids + 100, levels * 3, keys * 3, levels > 0


def batch_of(rows):
    rng = np.random.default_rng(rows)
    ranges = {
        "ids": (0, 200, "uint8"),
        "levels": (-(2**15), 2**15, "int16"),
        "keys": (-(2**62), 2**62, "int64"),
    }
    arrays = {name: rng.integers(low, high, (rows, 3), dtype) for name, (low, high, dtype) in ranges.items()}
    return arrays | {"flags": rng.random((rows, 3)) < 0.7}


def as_torch(batch):
    return {name: torch.tensor(x) for name, x in batch.items()}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    module = Mixed()
    return module, gk.from_torch(module, as_torch(batch_of(2)))


def assert_right(results, module, batch):
    for ours, theirs in zip(results, module(**as_torch(batch)), strict=True):
        np.testing.assert_array_equal(ours, theirs.detach().numpy(), strict=True)


def test_sessions_and_modules(model, device, tmp_path):
    (module, g), batch = model, batch_of(5)
    session = gk.build_inference_session(g, device=device)
    gk.export(session, tmp_path / "m.gkm", sizes={"batch": 4})
    for run in (session.run, gk.load(tmp_path / "m.gkm", device=device).run):
        assert_right(run(batch), module, batch)
        with pytest.raises(gk.InputError, match="40000, which does not fit in int16"):
            run(batch | {"levels": np.full((5, 3), 40000)})
        with pytest.raises(gk.InputError, match=r"input 'ids'.*out of range"):
            run(batch | {"ids": np.full((5, 3), 200, "uint8")})


def test_cuda_tensors(model, need, tmp_path):
    need("cuda")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    (module, g), batch = model, batch_of(5)
    gk.export(gk.build_inference_session(g, device="cuda"), tmp_path / "m.gkm", sizes={"batch": 4})
    results = gk.load(tmp_path / "m.gkm").run({name: x.cuda() for name, x in as_torch(batch).items()})
    assert_right(map(np.asarray, results), module, batch)


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_a_c_library(model, need, tmp_path):
    (module, g), batch = model, batch_of(5)
    gk.export(
        gk.build_inference_session(g, device=need("cpu")),
        tmp_path / "libmixed.so",
        sizes={"batch": 4},
        format="so",
    )
    library, handle = ctypes.CDLL(str(tmp_path / "libmixed.so")), ctypes.c_void_p()
    results = [np.zeros((5, 3), dtype) for dtype in ("float32", "uint8", "int16", "int64", "int32")]

    def run(batch):
        sides = [*list(batch.values())[:3], batch["flags"].astype("int32")], results
        pointers = [(ctypes.c_void_p * len(side))(*(x.ctypes.data for x in side)) for side in sides]
        return library.mixed_run(handle, (ctypes.c_int64 * 1)(5), *pointers)

    assert library.mixed_open(ctypes.byref(handle), 1) == 0 and run(batch) == 0
    assert_right([*results[:4], results[4].astype(bool)], module, batch)
    assert run(batch | {"ids": np.full((5, 3), 200, "uint8")}) != 0
    library.mixed_close(handle)


def test_a_loader_and_the_check(any_device):
    torch.manual_seed(0)
    module, data = Mixed(), batch_of(13)
    g = gk.from_torch(module, as_torch(batch_of(2)))
    g.set_outputs([g.sum(g.outputs[0])])
    session = gk.build_session(g, device=any_device)
    trainer = gk.Trainer(session, gk.TrainConfig(optimizer=gk.Optimizer.sgd(1.0)))
    trainer.train(gk.DataLoader(data, batch_size=4, drop_last=False), 1)
    module(**as_torch(data))[0].sum().backward()
    weight = module.table.weight
    np.testing.assert_allclose(
        session.read_param("table.weight"), (weight - weight.grad).detach(), 1e-5, 1e-5
    )
    assert gk.check(g, any_device, inputs=batch_of(4))
