"""Integer index expressions with known ranges.

Kernels read through reshapes, transposes and slices, which is all division and remainder. Knowing ranges
cancels most of it, and leaves contiguous runs visible as `base + lane`, which vector loads need.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Union

Integer = Union["Index", int]

_serials = itertools.count()


class Atom:
    """A term's factor: a TIR expression (`kind` "expr"), or "div", "mod" or "range" of another index."""

    __slots__ = ("hash", "hi", "inner", "key", "kind", "lo", "n")

    def __init__(self, kind: str, inner: Any, n: int, lo: int, hi: int) -> None:
        self.kind, self.inner, self.n, self.lo, self.hi = kind, inner, n, lo, hi
        self.key: tuple[Any, ...] = (kind, next(_serials)) if kind == "expr" else (kind, n, inner.key)
        self.hash = hash(self.key) if kind == "expr" else hash((kind, n, inner))

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def reach(self) -> int:
        if self.kind in ("expr", "mod"):
            return max(-self.lo, self.hi)
        return self.inner.reach() // self.n + 1 if self.kind == "div" else self.inner.reach()


def _atom_order(term: tuple[Atom, int]) -> tuple[Any, ...]:
    return term[0].key


class Index:
    """A sum of multiples of atoms, plus a constant. `//` and `%` round down, and take positive integers."""

    __slots__ = ("_divided", "_terms_hash", "const", "hi", "key", "lo", "terms")

    def __init__(self, terms: Mapping[Atom, int] | None = None, const: int = 0) -> None:
        self.terms: dict[Atom, int] = {}
        self._divided: dict[int, tuple[Index, Index]] = {}
        lo = hi = const
        key, terms_hash = [], 0
        if terms:
            for atom, c in sorted(terms.items(), key=_atom_order) if len(terms) > 1 else terms.items():
                if c:
                    self.terms[atom] = c
                    key.append((atom.key, c))
                    lo += c * (atom.lo if c > 0 else atom.hi)
                    hi += c * (atom.hi if c > 0 else atom.lo)
                    terms_hash ^= atom.hash * c
        self.const, self.lo, self.hi, self.key = const, lo, hi, (tuple(key), const)
        self._terms_hash = terms_hash

    def _shifted(self, by: int) -> "Index":
        """Shares the terms, which need no sorting again."""
        made = Index.__new__(Index)
        made.terms, made._terms_hash, made._divided = self.terms, self._terms_hash, {}
        made.const, made.lo, made.hi = self.const + by, self.lo + by, self.hi + by
        made.key = self.key[0], made.const
        return made

    @staticmethod
    def of(value: Integer) -> "Index":
        return value if isinstance(value, Index) else Index(None, value)

    @staticmethod
    def variable(expr: Any, extent: int, start: int = 0) -> "Index":
        """An integer TIR expression that lies in range(start, start + extent)."""
        return _atom("expr", expr, 0, start, start + extent - 1)

    def __hash__(self) -> int:
        return hash((self._terms_hash, self.const))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __add__(self, other: Integer) -> "Index":
        if isinstance(other, int):
            return self._shifted(other) if other else self
        if not other.terms:
            return self + other.const
        if not self.terms:
            return other + self.const
        terms = self.terms.copy()
        for atom, c in other.terms.items():
            terms[atom] = terms.get(atom, 0) + c
        return Index(terms, self.const + other.const)

    __radd__ = __add__

    def __mul__(self, factor: int) -> "Index":
        if factor == 1 or not (self.terms or self.const):
            return self
        return Index({atom: c * factor for atom, c in self.terms.items()}, self.const * factor)

    __rmul__ = __mul__

    def __sub__(self, other: Integer) -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if divisor not in self._divided:
            self._divided[divisor] = self._divide(divisor)
        return self._divided[divisor]

    def _divide(self, divisor: int) -> tuple["Index", "Index"]:
        if not self.terms:
            return Index(None, self.const // divisor), Index(None, self.const % divisor)
        quotient, rest = self._split(divisor)
        if rest.hi < divisor:
            return quotient, rest
        for unit, coarse, fine in rest._lanes(divisor):
            high, low = divmod(coarse, divisor // unit)
            return quotient + high, low * unit + fine
        high = _atom("div", rest, divisor, rest.lo // divisor, rest.hi // divisor)
        low = _atom("mod", rest, divisor, 0, divisor - 1)
        only = next(iter(rest.terms))
        if rest.terms == {only: 1} and not rest.const:
            if only.kind == "div":
                high = only.inner // (only.n * divisor)
            elif only.kind == "mod" and only.n % divisor == 0:
                high, low = only.inner // divisor % (only.n // divisor), only.inner % divisor
        return quotient + high, low

    def _split(self, unit: int) -> tuple["Index", "Index"]:
        """(q, r) with self = q * unit + r and the least value of r in range(unit)."""
        rest = Index({atom: c for atom, c in self.terms.items() if c % unit}, self.const)
        carry = rest.lo // unit
        whole = {atom: c // unit for atom, c in self.terms.items() if c % unit == 0}
        return Index(whole, carry), rest - carry * unit

    def _lanes(self, multiple: int = 0) -> Iterator[tuple[int, "Index", "Index"]]:
        """Each (unit, q, r) with self = q * unit + r, r in range(unit) and unit dividing `multiple`."""
        unit = multiple
        for c in sorted(map(abs, self.terms.values()), reverse=True):
            unit = math.gcd(unit, c)
            if unit == 1:
                return
            coarse, fine = self._split(unit)
            if fine.hi < unit:
                yield unit, coarse, fine

    def at(self, values: Mapping["Index", int]) -> int:
        """The value for given variables. The others count as zero."""
        total = self.const
        for atom, c in self.terms.items():
            if atom.kind == "expr":
                total += c * values.get(Index({atom: 1}), 0)
            else:
                inner = atom.inner.at(values)
                total += c * {"div": inner // atom.n, "mod": inner % atom.n, "range": inner}[atom.kind]
        return total

    def reach(self) -> int:
        """How far from zero it, or a part of its sum, may be. Unlike `lo` and `hi`, this needs no guard."""
        return abs(self.const) + sum(abs(c) * atom.reach() for atom, c in self.terms.items())

    def __repr__(self) -> str:
        return f"Index{self.key}"


def _atom(kind: str, inner: Any, n: int, lo: int, hi: int) -> Index:
    return Index(None, lo) if lo == hi else Index({Atom(kind, inner, n, lo, hi): 1})


# Indices that must all be zero or more. Loads and stores happen only where their guard holds.
Guard = frozenset[Index]
ALWAYS: Guard = frozenset()
NEVER: Guard = frozenset([Index(None, -1)])


def at_least(index: Index, bound: Integer) -> Guard:
    slack = index - bound
    if slack.lo >= 0 or slack.hi < 0:
        return ALWAYS if slack.lo >= 0 else NEVER
    # Without its lane, the condition is the same for a whole vector.
    return frozenset([next((coarse for _, coarse, _ in slack._lanes()), slack)])


def below(index: Index, bound: Integer) -> Guard:
    return at_least(Index.of(bound) - 1, index)


def within(index: Index, extent: int, guard: Guard = ALWAYS) -> tuple[Index, Guard]:
    """Adds `0 <= index < extent` to a guard, and gives the index as it is known to be under that guard."""
    if index.lo >= 0 and index.hi < extent:
        return index, guard
    guard = guard | at_least(index, 0) | below(index, extent)
    if guard >= NEVER:
        return Index(), NEVER
    unit, coarse, fine = next(index._lanes(extent), (1, index, Index()))
    count = extent // unit
    return _atom("range", coarse, count, max(coarse.lo, 0), min(coarse.hi, count - 1)) * unit + fine, guard


def exact_quotient(index: Index, divisor: int, guard: Guard) -> tuple[Index, Guard]:
    quotient, remainder = divmod(index, divisor)
    return quotient, guard | below(remainder, 1)


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    digits = []
    for size in reversed(shape[1:]):
        position, digit = divmod(position, size)
        digits.append(digit)
    return [position, *reversed(digits)] if shape else []


def flatten(coordinates: Iterable[Integer], shape: Sequence[int]) -> Index:
    position = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        position = position * size + (coordinate if size > 1 else 0)
    while (simpler := _recombine(position)) is not None:
        position = simpler
    return position


def _recombine(index: Index) -> Index | None:
    """Puts x % n and x // n back together, if both are there."""
    for atom, c in index.terms.items():
        if atom.kind == "mod":
            high = atom.inner // atom.n
            if high.terms and all(index.terms.get(a) == k * c * atom.n for a, k in high.terms.items()):
                return index + (atom.inner - high * atom.n - Index({atom: 1})) * c
    return None
