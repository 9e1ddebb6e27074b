"""PyTorch's tensors as a device's memory."""

import gc
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.ir.dtypes import to_memory
from gradkiln.ir.types import TensorType
from gradkiln.train.pytorch.tensors import blank, borrow, device_of, fits, ordered, restored, stored


def test_borrowed_memory_is_the_tensors_own_and_keeps_it_alive(place):
    device, tensor = device_of(place), torch.zeros(5, device=place)
    memory, storage = borrow(device, tensor, lasting=True), weakref.ref(tensor.untyped_storage())
    with ordered(device):
        device.write(memory, np.arange(5, dtype="float32"))
    assert tensor.tolist() == [0, 1, 2, 3, 4]
    tensor.data = torch.ones(5, device=place)
    gc.collect()
    assert storage() is not None and device.read(memory).view("float32").tolist() == [0, 1, 2, 3, 4]
    del memory
    assert storage() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "int32", "uint8", "bool"])
def test_any_tensor_reaches_a_slot_and_comes_back(place, dtype):
    device, type = device_of(place), TensorType((3, 5), dtype)
    tensor = (torch.arange(16, device=place) % 7).to(getattr(torch, dtype))[1:].view(5, 3).T
    slot, source, target = device.allocate(type.nbytes), stored(tensor, dtype), blank(type, place)
    with ordered(device):
        device.copy(slot, borrow(device, source))
        device.copy(borrow(device, target), slot)
    wanted = to_memory(tensor.float().cpu().numpy(), dtype)
    np.testing.assert_array_equal(device.read(slot).view(wanted.dtype)[:15], wanted[:15])
    torch.testing.assert_close(restored(target, type), tensor, rtol=0, atol=0)


def test_only_what_kernels_can_use_is_borrowed():
    whole, halves = torch.zeros(4, 4), torch.zeros(8, dtype=torch.bfloat16)
    assert stored(whole, "float32") is whole and fits(whole[1:]) and fits(halves[2:])
    for tensor in (whole.T, whole[:1].expand(4, 4), whole.double(), whole > 0, halves[:3], halves[1:3]):
        with pytest.raises(ValueError, match="kernels cannot use"):
            borrow(open_device("cpu"), tensor)
    with pytest.raises(gk.DeviceError, match="not on meta"):
        device_of(torch.device("meta"))
