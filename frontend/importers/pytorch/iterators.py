"""Iterators and queues. A trace would take one item, and every later call would use that again."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..common.refusals import UnsupportedError
from .state_places import METHODS, Place, is_feed, shown

_TAKING = frozenset({"__next__", "send", "get", "get_nowait"})


class _Closed:
    """Stands for a feed, which other threads may go on using."""

    def __init__(self, feed: Any, name: str) -> None:
        vars(self).update(_feed=feed, _name=name, _thread=threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        if name in _TAKING and threading.get_ident() == self._thread:
            raise UnsupportedError(
                f"it takes an item from {self._name!r}, which a trace would do only once: "
                "take it outside, and pass it as an argument"
            )
        return getattr(self._feed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._feed, name, value)

    def __bool__(self) -> bool:
        return bool(self._feed)

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()


def _closed(x: Any, name: str) -> Any:
    """`x` itself, unless it has a feed in a place that cannot be written."""
    if is_feed(x):
        return _Closed(x, name)
    if type(x) is tuple:
        parts = tuple(_closed(each, name) for each in x)
        return x if all(a is b for a, b in zip(parts, x, strict=True)) else parts
    if isinstance(x, METHODS) and is_feed(x.__self__) and x.__name__ in _TAKING:
        closed = _Closed(x.__self__, name)
        return lambda *args, **kwargs: closed.__getattr__(x.__name__)(*args, **kwargs)
    return x


@contextlib.contextmanager
def feeds_closed(found: Mapping[str, Place]) -> Iterator[None]:
    """Taking from one is refused before any item is lost."""
    with contextlib.ExitStack() as afterwards:
        for name, place in found.items():
            if place.write and (closed := _closed(place.value, shown(name))) is not place.value:
                afterwards.callback(place.write, place.value)
                place.write(closed)
        yield
