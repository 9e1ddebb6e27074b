"""What an importer cannot read is gathered, and refused all at once."""

import contextlib
from collections.abc import Iterator

from ....ir.support.errors import GradkilnError, GraphError
from ....ir.support.origins import printable


class UnsupportedError(GraphError):
    """Why one operator cannot be imported, as a phrase that follows its name."""


def refuse_unless(holds: object, reason: str) -> None:
    if not holds:
        raise UnsupportedError(reason)


def first_line(error: BaseException) -> str:
    return next(
        (line.strip()[:300] for line in str(error).splitlines() if line.strip()), type(error).__name__
    )


class Refusals:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def add(self, operator: str, reason: str, place: str = "") -> None:
        self._places.setdefault((operator, reason), []).append(place)

    @contextlib.contextmanager
    def noting(self, operator: str, place: str = "") -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except GradkilnError as error:
            self.add(operator, first_line(error), place)
        except Exception as error:
            # TVM's converters reject what they do not expect with any kind of exception.
            self.add(operator, f"could not be converted ({type(error).__name__}: {first_line(error)})", place)

    def lines(self) -> list[str]:
        lines = []
        for (operator, reason), places in self._places.items():
            notes = [f"{len(places)} times"] * (len(places) > 1) + [f"at {places[0]}"] * bool(places[0])
            lines.append(printable(f"{operator}: {reason}" + (f" ({', '.join(notes)})" if notes else "")))
        return lines

    def raise_if_any(self, source: str) -> None:
        if self._places:
            raise GraphError("\n  ".join([f"{source} cannot be imported:", *self.lines()]))
