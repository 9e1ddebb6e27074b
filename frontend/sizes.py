"""Named sizes: integer polynomials over names, which stand in for ints until the sizes are known."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from ..ir.support.errors import ShapeError

# An int or a Size. The operator table is typed for ints, and takes a Size by duck typing.
Dim = Any
Dims = tuple[Dim, ...]


class _Quotient(NamedTuple):
    """A floor division that does not come out evenly, kept as one factor."""

    dividend: Dim
    divisor: Dim


class _Smaller(NamedTuple):
    """The smaller of two sizes, where the names decide which that is. As a tuple it equals no quotient."""

    sizes: tuple[Dim, Dim]


_Factor = str | _Quotient | _Smaller
_Product = tuple[_Factor, ...]
_Terms = dict[_Product, int]


def _product(factors: Iterable[_Factor]) -> _Product:
    return tuple(sorted(factors, key=repr))


def terms_of(size: Dim) -> _Terms:
    return size._terms if isinstance(size, Size) else {(): int(size)} if size else {}


def _total(terms: Iterable[tuple[_Product, int]]) -> Dim:
    found: _Terms = {}
    for product, factor in terms:
        found[product] = found.get(product, 0) + factor
    found = {product: found[product] for product in sorted(found, key=_rank) if found[product]}
    return Size(found) if any(found) else found.get((), 0)


def _rank(product: _Product) -> tuple[int, list[str]]:
    return -len(product), [repr(factor) for factor in product]


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Long division of polynomials, or None if something is left over."""
    quotient = 0
    lead, scale = next(iter(terms_of(divisor).items()))
    while dividend != 0:
        product, factor = next(iter(terms_of(dividend).items()))
        if factor % scale or Counter(lead) - Counter(product):
            return None
        step = _total([(_product((Counter(product) - Counter(lead)).elements()), factor // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ShapeError(f"the size {dividend} cannot be divided by zero")
    if not isinstance(dividend, Size) and not isinstance(divisor, Size):
        return dividend // divisor
    exact = exact_quotient(dividend, divisor)
    if exact is not None:
        return exact
    if isinstance(divisor, Size) or divisor < 0:
        return Size({(_Quotient(dividend, divisor),): 1})
    whole = _total((product, factor // divisor) for product, factor in terms_of(dividend).items())
    rest = dividend - whole * divisor
    return whole + Size({(_Quotient(rest, divisor),): 1}) if isinstance(rest, Size) else whole


class Size:
    """A size that depends on names. It takes `+ - * // %` with ints and other sizes."""

    __slots__ = ("_terms",)

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms

    def __add__(self, other: Dim) -> Dim:
        return _total([*self._terms.items(), *terms_of(other).items()]) if is_size(other) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if not is_size(other):
            return NotImplemented
        pairs = ((a, b) for a in self._terms.items() for b in terms_of(other).items())
        return _total((_product(a[0] + b[0]), a[1] * b[1]) for a, b in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if is_size(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other if is_size(other) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other) if is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self) if is_size(other) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def _unknown(self, *_: Any) -> NoReturn:
        raise ShapeError(f"a fixed size is needed here, but {self} is not known until the graph runs")

    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __pow__ = _unknown

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self._terms == {(other,): 1}
        return isinstance(other, Size) and other._terms == self._terms

    def __hash__(self) -> int:
        return hash(name_of(self) or tuple(self._terms.items()))

    def __repr__(self) -> str:
        parts = []
        for product, factor in self._terms.items():
            words = [str(abs(factor))] if abs(factor) != 1 or not product else []
            words += map(_shown, product)
            parts.append(("- " if factor < 0 else "+ ") + "*".join(words))
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]


def _shown(factor: _Factor) -> str:
    if isinstance(factor, _Smaller):
        return f"min{factor.sizes}"
    return factor if isinstance(factor, str) else f"({_term(factor.dividend)} // {_term(factor.divisor)})"


def _term(size: Dim) -> str:
    return f"({size})" if isinstance(size, Size) and not name_of(size) else str(size)


def is_int(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def is_size(value: Any) -> bool:
    return isinstance(value, Size) or is_int(value)


def named(name: str) -> Size:
    return Size({(name,): 1})


def name_of(size: Dim) -> str | None:
    """The name, if the size is just a name."""
    if isinstance(size, Size) and len(size._terms) == 1:
        ((product, factor),) = size._terms.items()
        if factor == 1 and len(product) == 1 and isinstance(product[0], str):
            return product[0]
    return None


def is_negative(size: Dim) -> bool:
    """Whether it is below zero whatever the names stand for."""
    return size != 0 and all(factor < 0 for factor in terms_of(size).values())


def grows(size: Dim) -> bool:
    """Whether it never falls as a name's value rises."""

    def rises(factor: _Factor) -> bool:
        if isinstance(factor, _Quotient):
            return isinstance(factor.divisor, int) and factor.divisor > 0 and least(factor.dividend) >= 0
        return isinstance(factor, str) or min(map(least, factor.sizes)) >= 0

    return all(scale > 0 and all(map(rises, product)) for product, scale in terms_of(size).items() if product)


def least(size: Dim) -> float:
    """A bound that the size is never below, given that each name stands for at least 1."""
    return resolve(size, dict.fromkeys(names_in(size), 1)) if grows(size) else -math.inf


def smaller(a: Dim, b: Dim) -> Dim:
    for low, high in ((a, b), (b, a)):
        if least(high - low) >= 0:
            return low
    first, second = sorted((a, b), key=repr)
    return Size({(_Smaller((first, second)),): 1})


def larger(a: Dim, b: Dim) -> Dim:
    return a + b - smaller(a, b)


def names_in(value: Any) -> set[str]:
    """The names in a size or a tuple of sizes. Any other value has none."""
    if isinstance(value, tuple):
        return set().union(*map(names_in, value))
    if not isinstance(value, Size):
        return set()
    factors = (factor for product in value._terms for factor in product)
    return set().union(*({f} if isinstance(f, str) else names_in(f) for f in factors))


def resolve(value: Any, sizes: Mapping[str, int]) -> Any:
    """A size or a tuple of sizes with the names filled in. Any other value stays as it is."""
    if isinstance(value, tuple):
        return tuple(resolve(each, sizes) for each in value)
    if not isinstance(value, Size):
        return value
    total = 0
    for product, term in value._terms.items():
        for factor in product:
            if isinstance(factor, _Quotient):
                dividend, divisor = resolve(factor, sizes)
                if divisor == 0:
                    raise ShapeError(f"the size {factor.divisor} is zero")
                term *= dividend // divisor
            elif isinstance(factor, _Smaller):
                term *= min(resolve(factor.sizes, sizes))
            elif factor in sizes:
                term *= int(sizes[factor])
            else:
                raise ShapeError(f"no input gives the named size {factor!r}")
        total += term
    return total


def rebuilt(
    size: Dim,
    name: Callable[[str], Any],
    quotient: Callable[[Dim, Dim], Any],
    minimum: Callable[[Dim, Dim], Any],
) -> Any:
    """The polynomial in another arithmetic, from what each of its factors is there."""

    def value(factor: _Factor) -> Any:
        if isinstance(factor, _Quotient):
            return quotient(*factor)
        return minimum(*factor.sizes) if isinstance(factor, _Smaller) else name(factor)

    terms = []
    for product, scale in terms_of(size).items():
        factors = [*map(value, product), *[scale] * (scale != 1 or not product)]
        terms.append(math.prod(factors[1:], start=factors[0]))
    return sum(terms[1:], terms[0]) if terms else 0


def substitute(value: Any, sizes: Mapping[str, int]) -> Any:
    """As `resolve`, but the names that are not in `sizes` stay."""
    if isinstance(value, tuple):
        return tuple(substitute(each, sizes) for each in value)
    if not isinstance(value, Size) or names_in(value).isdisjoint(sizes):
        return value
    return rebuilt(
        value,
        lambda name: sizes[name] if name in sizes else named(name),
        lambda a, b: _floor_divide(substitute(a, sizes), substitute(b, sizes)),
        lambda a, b: smaller(substitute(a, sizes), substitute(b, sizes)),
    )
