"""What an importer cannot read is gathered, and refused all at once."""

import contextlib
import logging
from collections.abc import Iterator

from ....ir.support.errors import GradkilnError, GraphError
from ....ir.support.origins import describe, printable
from ....ir.types import Origin

log = logging.getLogger("gradkiln.import")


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
        self._origins: dict[tuple[str, str], Origin | None] = {}

    def add(self, operator: str, reason: str, place: str = "", origin: Origin | None = None) -> None:
        self._origins.setdefault((operator, reason), origin)
        self._places.setdefault((operator, reason), []).append(place)

    @contextlib.contextmanager
    def noting(self, operator: str, place: str = "", origin: Origin | None = None) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except GradkilnError as error:
            self.add(operator, first_line(error), place, origin)
        except Exception:
            log.info("%s could not be converted", operator, exc_info=True)
            self.add(operator, "could not be converted with these arguments", place, origin)

    def lines(self) -> list[str]:
        lines = []
        for (operator, reason), places in self._places.items():
            notes = [f"{len(places)} times"] * (len(places) > 1) + [f"at {places[0]}"] * bool(places[0])
            lines.append(printable(f"{operator}: {reason}" + (f" ({', '.join(notes)})" if notes else "")))
            if origin := self._origins[operator, reason]:
                lines.append(printable(f"  {describe(origin)}"))
        return lines

    def raise_if_any(self, source: str) -> None:
        if self._places:
            raise GraphError("\n  ".join([f"{source} cannot be imported:", *self.lines()]))
