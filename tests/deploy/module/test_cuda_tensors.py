import gc
import types
import weakref

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.support import dlpack

from support.modules import bounded_graph, bounded_inputs, check_bounded, exported

W = np.random.default_rng(0).standard_normal((6, 5), "float32")


@pytest.fixture
def torch(need):
    need("cuda")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture
def module(torch, tmp_path):
    g = gk.Graph()
    g.set_outputs([g.relu(g.input("x", ["batch", 6]) @ g.parameter("w", W.shape, init=W))])
    return exported(g, tmp_path / "m", "cuda", sizes={"batch": [1, 4, 16]})


def check(got, x):
    np.testing.assert_allclose(np.asarray(got), np.maximum(x.astype("float64") @ W, 0), atol=1e-5)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_holds_its_owner_until_it_goes(max_version):
    owner = np.arange(6, dtype="int32")
    alive = weakref.ref(owner)
    capsule = dlpack.lend(owner, owner.ctypes.data, (2, 3), "int32", (dlpack.CUDA, 1), max_version)
    place = dlpack._place_in(capsule)
    lent = types.SimpleNamespace(__dlpack__=lambda stream, capsule=capsule: capsule)
    tensor = dlpack.borrow(lent, None)
    assert (place.device_type, place.device_id) == (2, 1)
    assert tensor[:3] == (owner.ctypes.data, (2, 3), "int32")
    del owner, lent, capsule
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_dtype_that_numpy_lacks_is_named():
    x = pytest.importorskip("torch").zeros(3).bfloat16()
    assert dlpack.borrow(x, None)[1:3] == ((3,), "bfloat16")


def test_a_borrowed_tensor_shows_its_layout():
    x = np.zeros((4, 1, 6), "float32")
    assert dlpack.borrow(x[1:], None)[:4] == (x.ctypes.data + 24, (3, 1, 6), "float32", True)
    assert dlpack.borrow(x.swapaxes(0, 1) > 0, None)[1:4] == ((1, 4, 6), "bool", True)
    assert not any(dlpack.borrow(each, None).dense for each in (x.T, x[::2], x[..., :3], x[::-1]))


def test_tensors_are_read_and_written_where_they_lie(torch, module, monkeypatch):
    x = torch.randn(48, 6, device="cuda", requires_grad=True)
    check(module.run({"x": x[:16]})[0], x[:16].detach().cpu().numpy())
    for name in ("copy", "copy_rows", "write", "read", "read_later"):
        monkeypatch.setattr(module._device, name, None)
    results = [module.run({"x": x[start:]})[0] for start in (0, 16, 32)]
    monkeypatch.undo()
    for got, start in zip(results, (0, 16, 32), strict=True):
        assert torch.from_dlpack(got).data_ptr() == torch.from_dlpack(got).data_ptr()
        check(torch.from_dlpack(got).cpu(), x[start:].detach().cpu().numpy())
    (got,) = module.run({"x": np.ones((16, 6))})
    assert type(got) is np.ndarray
    check(got, np.ones((16, 6)))


@pytest.mark.parametrize("rows", [1, 3, 13, 16, 39])
def test_rows_that_are_unaligned_or_too_few_are_served(torch, module, rows):
    x = torch.randn(rows * 6 + 1, device="cuda")[1:].view(rows, 6)
    check(module.run({"x": x})[0], x.cpu().numpy())


def test_every_kind_of_tensor_is_padded_and_chunked(torch, tmp_path):
    g = gk.Graph()
    x, keep, scale = g.input("x", [3, "n"]), g.input("keep", ["n"], dtype="bool"), g.input("scale", [])
    ids, table = g.input("ids", ["n"], dtype="int32"), g.parameter("table", [4, 1], init=np.arange(4.0))
    y = g.where(keep, x * scale, 0.0)
    g.set_outputs(
        [y, y > 0, g.argmax(x, 0), g.embedding(ids, table) + g.embedding(ids * 2, table), scale * 2]
    )
    module = exported(g, tmp_path / "m", "cuda", sizes={"n": [2, 7]})
    for rows in (1, 7, 9, 19):
        inputs = {"x": np.random.default_rng(rows).standard_normal((3, rows), "float32")}
        inputs |= {"keep": np.arange(rows) % 3 > 0, "ids": np.arange(rows, dtype="int32") % 2}
        tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
        results = module.run(tensors | {"scale": 3})
        for got, want in zip(results, module.run(inputs | {"scale": 3}), strict=True):
            np.testing.assert_array_equal(torch.from_dlpack(got).cpu().numpy(), want, strict=True)
    for wild, message in ((4, "4 is out of range"), (2, "a computed id is out of range")):
        with pytest.raises(gk.InputError, match=message):
            module.run(tensors | {"scale": 3, "ids": tensors["ids"] * wild})


def test_tensors_below_their_bounds_are_served(torch, tmp_path):
    module = exported(bounded_graph(), tmp_path / "m", "cuda", sizes={"batch": 4}, bounds={"seq": 5})
    for sizes in (5, 4), (3, 4), (1, 1), (2, 9):
        inputs = bounded_inputs(*sizes)
        results = module.run({name: torch.from_numpy(array).cuda() for name, array in inputs.items()})
        check_bounded(list(map(np.asarray, results)), inputs)


def test_work_on_the_callers_stream_is_waited_for_and_never_overtaken(torch, module):
    x, stream = torch.zeros(16, 6, device="cuda"), torch.cuda.Stream()
    module.run({"x": x})[0], x.add_(0).clone(), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        first = torch.from_dlpack(module.run({"x": x.add_(1)})[0])
        torch.cuda._sleep(50_000_000)
        late, address = first.clone(), first.data_ptr()
    del first
    second = torch.from_dlpack(module.run({"x": torch.zeros(16, 6, device="cuda")})[0])
    stream.synchronize()
    assert second.data_ptr() == address
    check(late.cpu(), np.ones((16, 6)))


def test_an_output_outlives_later_runs_and_its_module(torch, module):
    x = torch.randn(4, 6, device="cuda")
    kept = torch.from_dlpack(module.run({"x": x})[0])
    for _ in range(4):
        module.run({"x": -x})
    module.close()
    gc.collect()
    check(kept.cpu(), x.cpu().numpy())
    with pytest.raises(gk.InputError, match="closed"):
        module.run({"x": x})


def test_memory_is_not_freed_under_a_kernel_that_is_yet_to_read_it(torch, module):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        got = torch.from_dlpack(module.run({"x": torch.ones(2**16, 6, device="cuda")})[0])
        late = got.clone().zero_()
        module.close()
        torch.cuda._sleep(50_000_000)
        late.copy_(got)
    del got
    assert stream.query()
    check(late.cpu(), np.ones((2**16, 6)))


def test_cupy_arrays_pass_too(torch, module):
    cupy = pytest.importorskip("cupy")
    x = np.random.default_rng(1).standard_normal((5, 6), "float32")
    with cupy.cuda.Stream(non_blocking=True):
        (got,) = module.run({"x": cupy.asarray(x)})
        check(cupy.from_dlpack(got).get(), x)
    check(np.from_dlpack(got, device="cpu"), x)
    copied = torch.from_dlpack(got.__dlpack__(copy=True))
    assert copied.data_ptr() != cupy.from_dlpack(got).data.ptr
    check(copied.cpu(), x)


def test_tensors_that_cannot_be_read_in_place_are_refused(torch, module):
    class Elsewhere:
        def __dlpack_device__(self):
            return 2, 7

    x = torch.zeros(6, 6, device="cuda")
    for value, message in [
        (x.T, "make it contiguous"),
        (x[:1].expand(6, 6), "make it contiguous"),
        (x.bfloat16(), "of bfloat16, but the module reads float32"),
        (x[:, :5].contiguous(), r"takes 'x' \[batch, 6\], but got \[6, 5\]"),
        (x[:0], r"but got \[0, 6\]"),
        (Elsewhere(), "on cuda:7, but the module is on cuda:0"),
    ]:
        with pytest.raises(gk.InputError, match=message):
            module.run({"x": value})
