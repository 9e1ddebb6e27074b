"""Where a graph sorts its tokens for a grouped product and puts them back, so that none affects another.

The indices are worked out with NumPy for a few drawn texts. A row of floats is followed as a hash of all that
went into it. A value is back in order once each token has the same hash wherever it stands, in every text.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir.ops import OPS
from ...ir.ops.axes import Fate, Role
from ..sizes import Dim, names_in, resolve
from ..tensor import Tensor
from .traversal import fates

# Of each text: what every named size is, and how many different tokens it has. One loads the fewest experts.
_TEXTS = (1, 5), (2, 5), (5, 5), (5, 2), (23, 1)
_TOKENS = max(kinds for _, kinds in _TEXTS)
_FIRST_OPERAND = ("alias", "custom", "checked", "required", "asserted", "divided", "surrogate")


class Routing:
    """`nodes` are in order and end with the result. It is empty unless all that is sorted is put back.

    inner   the nodes from each sort up to the values that are back in order, with the sizes that they read
    edges   what those read from the inputs, and the values that are back in order. The first axis of each has
            so many rows for each of the `tokens`, one after another
    """

    def __init__(
        self, nodes: Sequence[Tensor], operands: Callable[[Tensor], tuple[Tensor, ...]], tokens: Dim
    ) -> None:
        self.inner, self.edges = set[Tensor](), dict[Tensor, int]()
        self._operands, self._tokens = operands, tokens
        self._fed, self._exact, self._keys = set[Tensor](), set[Tensor](), dict[Tensor, int]()
        self._survey(nodes)
        if self._keys and not self._follow(nodes):
            self.inner, self.edges = set(), {}

    def _per_token(self, x: Tensor) -> int | None:
        count = x.shape[0] // self._tokens if x.shape and x.shape[0] % self._tokens == 0 else None
        return count if isinstance(count, int) else None

    def _survey(self, nodes: Sequence[Tensor]) -> None:
        """Finds the keys of the sorts with their numbers of groups, and what those and the sizes settle."""
        waiting = list[Tensor]()
        for node in nodes:
            args = self._operands(node)
            if node._op == "input" or not self._fed.isdisjoint(args):
                self._fed.add(node)
            is_sort = node._op == "sort" and len(node.shape) == 1 and self._per_token(args[0])
            if is_sort and args[0] in self._fed and args[0] not in self._exact:
                waiting.append(args[0])
                self._exact.add(args[0])
            elif node._op == "grouped_matmul" and isinstance(groups := args[1].shape[0], int):
                self._keys |= dict.fromkeys(waiting, groups)
                waiting = []
            self._note_if_exact(node)
        # Again, for what read the keys before they were known as such.
        self._exact = set(self._keys)
        for node in nodes if self._keys else ():
            self._note_if_exact(node)

    def _note_if_exact(self, node: Tensor) -> None:
        is_computed = (node._op in OPS and node._op != "grad") or node._op in _FIRST_OPERAND
        if is_computed and self._exact.issuperset(self._operands(node)):
            self._exact.add(node)

    def _follow(self, nodes: Sequence[Tensor]) -> bool:
        texts = [_Text(self, seed, *each) for seed, each in enumerate(_TEXTS)]
        astray = set(self._keys)
        for node in nodes:
            if astray.isdisjoint(args := self._operands(node)):
                continue
            if node in self._keys:
                return False
            for x in self._fed.intersection(args) - self.inner:
                if not (count := self._per_token(x)):
                    return False
                self.edges[x] = count
            self.inner.add(node)
            if node not in self._exact and (count := self._per_token(node)) and _agree(texts, node):
                self.edges[node] = count
            else:
                astray.add(node)
        outside = {nodes[-1]}
        for node in reversed(nodes):
            if node in self._exact and node not in self._fed and node not in outside:
                self.inner.add(node)
            elif node not in self.inner:
                outside.update(self._operands(node))
        return nodes[-1] not in astray


def _agree(texts: list["_Text"], node: Tensor) -> bool:
    first: dict[int, bytes] = {}
    for text in texts:
        if (rows := text.rows(node)) is None:
            return False
        for token, own in zip(text.tokens.tolist(), rows.reshape(len(text.tokens), -1), strict=True):
            if first.setdefault(token, own.tobytes()) != own.tobytes():
                return False
    return True


class _Text:
    def __init__(self, routing: Routing, seed: int, size: int, kinds: int) -> None:
        self._routing, self._size = routing, size
        self.tokens = np.random.default_rng(seed).integers(kinds, size=self._sized(routing._tokens))
        self._values, self._rows = dict[Tensor, np.ndarray](), dict[Tensor, np.ndarray | None]()

    def _sized(self, value: Any) -> Any:
        return resolve(value, dict.fromkeys(names_in(value), self._size))

    def _drawn(self, x: Tensor, below: int) -> np.ndarray:
        """The same for a token in every text."""
        shape = _TOKENS, self._routing.edges[x]
        return np.random.default_rng(0).integers(below, size=shape)[self.tokens].reshape(-1)

    def _value(self, x: Tensor) -> np.ndarray:
        if x not in self._values:
            self._values[x] = self._computed(x)
        return self._values[x]

    def _computed(self, x: Tensor) -> np.ndarray:
        if x in self._routing._keys:
            return self._drawn(x, self._routing._keys[x]).astype(x.dtype)
        args = self._routing._operands(x)
        if x._op in _FIRST_OPERAND:
            return self._value(args[0])
        if x._op == "broadcast_to":
            return np.broadcast_to(self._value(args[0]), self._sized(x.shape))
        attrs = {key: self._sized(value) for key, value in x._attrs.items()}
        attrs |= {"shape": self._sized(x.shape)} if "shape" in attrs else {}
        with np.errstate(all="ignore"):
            return np.asarray(OPS[x._op].reference(*map(self._value, args), **attrs)).astype(x.dtype)

    def rows(self, x: Tensor) -> np.ndarray | None:
        """A hash for each index of the first axis, or None if it is not known."""
        if x not in self._rows:
            self._rows[x] = self._hashed(x)
        return self._rows[x]

    def _column(self, x: Tensor) -> np.ndarray | None:
        """Of a value that is worked out, if it has one number for each row."""
        if x not in self._routing._exact:
            return None
        value = self._value(x)
        is_even = all(n == 1 or not step for n, step in zip(value.shape[1:], value.strides[1:], strict=True))
        return value.flat[np.arange(len(value)) * (value.size // len(value))] if is_even else None

    def _hashed(self, x: Tensor) -> np.ndarray | None:
        routing, args, count = self._routing, self._routing._operands(x), self._sized(x.shape[0])
        if x in routing._exact:
            return None if (column := self._column(x)) is None else _bits(column)
        if x not in routing.inner:
            return _bits(self._drawn(x, 2**52) if x in routing.edges else np.arange(count))
        if x._op in _FIRST_OPERAND or (x._op == "reshape" and x.shape[0] == args[0].shape[0]):
            return self.rows(args[0])
        if x._op in ("take", "gather") and x._attrs["axis"] == 0:
            rows, ids = self.rows(args[0]), self._column(args[1])
            return None if rows is None or ids is None else rows.take(ids, mode="clip")
        if x._op == "grouped_matmul":
            ends = None if args[1] in routing._fed else self._column(args[2])
            groups = None if ends is None else _bits(np.searchsorted(ends, np.arange(count), "right"))
            return _mixed([self.rows(args[0]), groups], count)
        return _mixed([self._part(*each) for each in zip(args, fates(x, args), strict=True)], count)

    def _part(self, x: Tensor, its_fates: Sequence[Fate]) -> np.ndarray | None:
        """What an operand gives to each row of a result."""
        along = [(axis, fate.role) for axis, fate in enumerate(its_fates) if fate.to == 0]
        if along == [(0, Role.KEPT)]:
            return self.rows(x)
        if x in self._routing._fed or any(role is not Role.BROADCAST for _, role in along):
            return None
        return _bits(np.array([self._value(x).sum() if x in self._routing._exact else 0]))


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype("float64").view("uint64")


def _mixed(parts: list[np.ndarray | None], count: int) -> np.ndarray | None:
    mixed = np.zeros(count, "uint64")
    for part in parts:
        if part is None:
            return None
        mixed = (mixed ^ part ^ part >> 32) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> 29
    return mixed
