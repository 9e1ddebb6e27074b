"""Tensors whose values are on a device that PyTorch cannot read, until they are used.

A sleeping tensor is the user's own object, with its contents exchanged for some that have no memory. Any use
that PyTorch tells us of wakes it first, and any other is refused. A tensor whose memory can be reached in
another way, as through a view, cannot sleep.
"""

import contextlib
import copy
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ...ir.support.errors import InputError
from ...ir.support.imports import interrupt_put_off

_SLEEP = "_gradkiln_sleep"
_PROPERTIES = (
    "shape dtype device layout ndim nbytes itemsize requires_grad is_leaf grad grad_fn is_cpu is_cuda"
)
_METHODS = "size dim numel stride element_size is_floating_point is_complex is_contiguous __len__"
# These do not need its values, and loops use them all the time.
_WITHOUT_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in (*_PROPERTIES.split(), "is_sparse", "is_meta")]
    + [getattr(torch.Tensor, name) for name in _METHODS.split()]
    + [torch.Tensor.grad.__set__]
)

_sleepers: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class _Sleep(NamedTuple):
    """`contents` is an object of no other use that has the tensor's. `fill` brings it up to date."""

    kind: type
    contents: torch.Tensor
    fill: Callable[[torch.Tensor], None]


class _Asleep(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_VALUES and (sleep := vars(args[0]).get(_SLEEP)):
            return func(sleep.contents, *args[1:], **(kwargs or {}))
        sleepers = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, _Asleep)]
        if not sleepers:
            raise _refusal()
        for x in sleepers:
            wake(x)
        return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise _refusal()

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(wake(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wake(self).__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:
        return wake(self).__repr__(**options)


def _refusal() -> InputError:
    return InputError("this tensor's values are on a device that PyTorch cannot read: call step.sync() first")


@functools.cache
def _asleep(kind: type) -> type:
    return type(kind.__name__, (_Asleep, kind), {})


def _holders(x: torch.Tensor) -> tuple[int, ...]:
    storage = x.untyped_storage()
    return x._use_count(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_SOLE_HOLDER = _holders(torch.empty(1))


def is_private(x: torch.Tensor) -> bool:
    """Whether this object is now the only way to its memory, unless that came from outside PyTorch."""
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_shared()
    return is_plain and not x.is_inference() and _holders(x) == _SOLE_HOLDER


def is_asleep(x: torch.Tensor) -> bool:
    return isinstance(x, _Asleep)


def contents_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """For what is not their values, such as their gradients or their versions."""
    return [vars(x)[_SLEEP].contents if _SLEEP in vars(x) else x for x in tensors] if _sleepers else tensors


def put_to_sleep(x: torch.Tensor, fill: Callable[[torch.Tensor], None]) -> bool:
    """For a tensor that is private. It fails if PyTorch itself has a weak reference to it."""
    kind: type = type(x)
    with _lock, interrupt_put_off(), torch.inference_mode(False):
        # On the CPU, `other.data = x` would take over its lack of memory, and crash later.
        hollow = torch.Tensor._make_wrapper_subclass(_asleep(kind), x.shape, dtype=x.dtype, device="meta")
        try:
            torch._C._swap_tensor_impl(x, hollow)
        except RuntimeError:
            return False
        x.__class__, hollow.__class__ = _asleep(kind), torch.Tensor
        vars(x)[_SLEEP], _sleepers[id(x)] = _Sleep(kind, hollow, fill), x
    return True


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def wake(x: torch.Tensor) -> torch.Tensor:
    if _SLEEP not in vars(x):
        return x
    with _lock, interrupt_put_off():
        if sleep := vars(x).get(_SLEEP):
            with _unobserved():
                sleep.fill(sleep.contents)
            torch._C._swap_tensor_impl(x, sleep.contents)
            x.__class__, sleep.contents.__class__ = sleep.kind, type(x)
            del vars(x)[_SLEEP], _sleepers[id(x)]
    return x


def wake_all() -> None:
    for x in list(_sleepers.values()):
        wake(x)
