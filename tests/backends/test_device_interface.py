"""What every Device promises: zeroed memory, and a queue that keeps its order."""

import functools
import gc

import numpy as np
import pytest

from gradkiln.backends.devices import open_device, survey
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, load

SIZE = 64 * 1031


@functools.cache
def loaded(device):
    """target = 2 * x + y"""
    (found,) = load(device, [case("axpy", lambda b, x, y: 2.0 * x + y, (SIZE,), (SIZE,))]).values()
    return found


def axpy(device, x, y, target):
    """Each operand is a Memory, or one and an offset."""
    function, code = loaded(device)
    places = [each if isinstance(each, tuple) else (each, 0) for each in (x, y, target)]
    regions = [Region(*place, 4 * SIZE, place == places[2]) for place in places]
    return Call(function, code, tuple(regions[n] for n in code.arguments))


def filled(device, value):
    memory = open_device(device).allocate(4 * SIZE)
    open_device(device).write(memory, np.full(SIZE, value, "float32"))
    return memory


def values(data):
    return set(data.view("float32").tolist())


def test_survey_describes_the_device_that_opens(device):
    assert survey(device)[0].spec == open_device(device).spec
    assert open_device(device) is open_device(device)
    assert open_device(device).free_bytes() > 0


@pytest.mark.parametrize("nbytes", [4, 1028, 2**20 + 4])
def test_memory_starts_as_zeros_even_when_reused(device, nbytes):
    d = open_device(device)
    for _ in range(3):
        memory = d.allocate(nbytes)
        data = d.read(memory)
        assert (data.dtype, data.shape, data.any()) == ("uint8", (nbytes,), False)
        d.write(memory, np.full(nbytes, 255, "uint8"))
        d.wait()


def test_write_takes_its_bytes_at_once_and_at_an_offset(device):
    d = open_device(device)
    memory, data = d.allocate(32), np.int32([[1, 2], [3, 4]])
    d.write(memory, data, 8)
    data[:] = 9
    d.write(memory, np.array(7, "int32"), 28)
    assert d.read(memory).view("int32").tolist() == [0, 0, 1, 2, 3, 4, 0, 7]


def test_copy_fills_the_start_of_its_target(device):
    d = open_device(device)
    source, target = d.allocate(8), d.allocate(16)
    d.write(target, np.int32([5, 5, 5, 5]))
    d.write(source, np.int32([1, 2]))
    d.copy(target, source)
    d.write(source, np.int32([3, 4]))
    assert d.read(target).view("int32").tolist() == [1, 2, 5, 5]


def test_snapshots_writes_and_replays_keep_their_order(device):
    d = open_device(device)
    x, total = filled(device, 1), filled(device, 0)
    replay, snapshots = d.record([axpy(device, x, total, total)]), []
    for value in (10, 100, 1000):
        replay()
        snapshots.append(d.read_later(total))
        d.write(x, np.full(SIZE, value, "float32"))
    assert [values(snapshot()) for snapshot in reversed(snapshots)] == [{222}, {22}, {2}]


def test_recorded_calls_wait_for_readers_and_writers(device):
    d = open_device(device)
    a, b, c, e = (filled(device, value) for value in (1, 2, 0, 0))
    order = [(a, b, c), (b, a, e), (e, e, a), (a, c, c), (c, b, b)]
    replay = d.record([axpy(device, *operands) for operands in order])
    wanted = {a: 1, b: 2, c: 0, e: 0}
    for _ in range(3):
        replay()
        for x, y, target in order:
            wanted[target] = 2 * wanted[x] + wanted[y]
    assert [values(d.read(memory)) for memory in wanted] == [{value} for value in wanted.values()]


def test_regions_of_one_arena(device):
    d = open_device(device)
    arena = d.allocate(12 * SIZE)
    d.write(arena, np.repeat(np.float32([1, 2, 0]), SIZE))
    first, second, third = ((arena, 4 * SIZE * n) for n in range(3))
    d.record([axpy(device, first, second, third), axpy(device, third, second, first)])()
    assert [values(part) for part in np.split(d.read(arena), 3)] == [{10}, {2}, {4}]


def test_a_recording_keeps_its_memory_alive(device):
    d = open_device(device)
    total = filled(device, 0)
    replay = d.record([axpy(device, filled(device, 3), total, total)])
    gc.collect()
    others = [filled(device, 50) for _ in range(3)]
    replay()
    assert values(d.read(total)) == {6}
    assert all(values(d.read(memory)) == {50} for memory in others)


def test_an_empty_recording_changes_nothing(device):
    d, memory = open_device(device), filled(device, 1)
    d.record([])()
    assert values(d.read(memory)) == {1}


def test_too_much_memory_is_an_error_that_leaves_the_device_usable(device):
    with pytest.raises(DeviceError):
        open_device(device).allocate(2**50)
    assert values(open_device(device).read(filled(device, 4))) == {4}
