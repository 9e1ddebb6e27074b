"""Einstein's summation. Operands join in pairs, the cheapest first, and a contraction is a matmul."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..arguments import need
from ..recorder import Recorder, operator
from ..sizes import Dim, Size
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(f"{_TERM}(,{_TERM})*(->{_TERM})?")
# Stands for a named size when orders are compared.
_LARGE = 1024


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    x: Tensor
    letters: str


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. The axes of an ellipsis get Greek ones."""
    text = "".join(equation.split()) if isinstance(equation, str) else "?"
    need(bool(_EQUATION.fullmatch(text)), 'an equation such as "ij,jk->ik"', equation)
    given, arrow, result = text.partition("->")
    terms = given.split(",")
    need(len(terms) == len(operands), f"{len(terms)} operands for {equation!r}", len(operands))
    spare = [len(x.shape) - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    for term, x, count in zip(terms, operands, spare, strict=True):
        need(count == 0 or (count > 0 and "..." in term), f"an axis for each letter of {term!r}", x)
    dots = "".join(chr(0x3B1 + n) for n in range(max(spare)))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, spare, strict=True)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    result = result.replace("...", dots) if arrow else dots + "".join(once)
    fits = len(set(result)) == len(result) and set(result) <= set("".join(terms))
    need(fits, "a result whose letters differ and are among the operands'", equation)
    return terms, result


class Einsum(Recorder):
    def _arranged(self: "Graph", term: _Term, wanted: str) -> Tensor:
        """With its axes in the order `wanted`, and summed over the others."""
        x = self.sum(term.x, [axis for axis, letter in enumerate(term.letters) if letter not in wanted])
        left = [letter for letter in term.letters if letter in wanted]
        return self.transpose(x, [left.index(letter) for letter in wanted])

    def _each_letter_once(self: "Graph", x: Tensor, letters: str, sizes: dict[str, Dim]) -> _Term:
        """Axes that only broadcast are dropped, and a repeated letter takes the diagonal."""
        real = [axis for axis, letter in enumerate(letters) if x.shape[axis] == sizes[letter]]
        x, letters = self._reshape(x, tuple(x.shape[n] for n in real)), "".join(letters[n] for n in real)
        while letter := next((each for each in letters if letters.count(each) > 1), ""):
            first, last, size = letters.index(letter), letters.rindex(letter), sizes[letter]
            others = [axis for axis in range(len(letters)) if axis not in (first, last)]
            x = self.transpose(x, [*others, first, last])
            flat = self._reshape(x, (*x.shape[:-2], size * size))
            x = self._emit("take", flat, self._iota(size) * (size + 1), axis=len(others))
            letters = "".join(letters[axis] for axis in others) + letter
        return _Term(x, letters)

    def _contracted(self: "Graph", a: _Term, b: _Term, kept: str, sizes: dict[str, Dim]) -> _Term:
        batch = "".join(letter for letter in a.letters if letter in b.letters and letter in kept)
        inner = "".join(letter for letter in a.letters if letter in b.letters and letter not in kept)
        rows = "".join(letter for letter in a.letters if letter not in b.letters and letter in kept)
        columns = "".join(letter for letter in b.letters if letter not in a.letters and letter in kept)
        x, y = self._arranged(a, batch + rows + inner), self._arranged(b, batch + inner + columns)
        lead, tall, deep, wide = (
            tuple(map(sizes.__getitem__, each)) for each in (batch, rows, inner, columns)
        )
        if x.dtype == "float32" and inner and (rows or columns):
            x = self._reshape(x, (*lead, math.prod(tall), math.prod(deep)))
            y = self._reshape(y, (*lead, math.prod(deep), math.prod(wide)))
            return _Term(self._reshape(x @ y, (*lead, *tall, *wide)), batch + rows + columns)
        x = self._reshape(x, (*x.shape, *(1 for _ in columns)))
        y = self._reshape(y, (*lead, *(1 for _ in rows), *deep, *wide))
        products = _Term(x * y, batch + rows + inner + columns)
        return _Term(self._arranged(products, batch + rows + columns), batch + rows + columns)

    @operator
    def einsum(self: "Graph", equation: str, *operands: Operand) -> Tensor:
        """Sums of products, as in `g.einsum("bij,bjk->bik", a, b)`. Axes of size 1 broadcast."""
        need(len(operands) > 0, "at least one operand", operands)
        tensors = [self._countable(x) for x in self._alike(*operands)]
        need(len({x.dtype for x in tensors}) == 1, "operands of one dtype (convert with g.cast)", *tensors)
        names, result = _parsed(equation, tensors)
        sizes: dict[str, Dim] = {}
        for x, letters in zip(tensors, names, strict=True):
            for letter, size in zip(letters, x.shape, strict=True):
                fits = size == 1 or sizes.get(letter, 1) in (1, size)
                need(fits, f"sizes that broadcast wherever {equation!r} pairs axes", *tensors)
                sizes[letter] = sizes.get(letter, 1) if size == 1 else size
        terms = [self._each_letter_once(*pair, sizes) for pair in zip(tensors, names, strict=True)]

        def work(pair: tuple[int, int]) -> int:
            letters = {letter for n in pair for letter in terms[n].letters}
            return math.prod(_LARGE if isinstance(sizes[each], Size) else sizes[each] for each in letters)

        while len(terms) > 1:
            first, second = min(itertools.combinations(range(len(terms)), 2), key=work)
            b, a = terms.pop(second), terms.pop(first)
            terms.insert(first, self._contracted(a, b, result + "".join(t.letters for t in terms), sizes))
        return self._arranged(terms[0], result)
