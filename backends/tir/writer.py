"""Writes the statements of a TIR function, in order."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm import get_global_func, ir, tirx

from ...ir.kernel import Kernel
from ...ir.support.errors import DeviceError
from ...ir.types import MAX_INDEX
from .index import Atom, Guard, Index, Integer

Expr = Any
T = TypeVar("T")

# In a kernel with more elements than this, whatever may get as far is computed in 64 bits.
SHORT_REACH = MAX_INDEX

# TVM's Python wrappers of these take several times as long as the functions do, and run for every value.
_call, _var, _bind = map(get_global_func, ("ir.Call", "ir.Var", "tirx.Bind"))
_EXTERN, _PURE_EXTERN = map(ir.Op.get, ("tirx.call_extern", "tirx.call_pure_extern"))
_type = functools.cache(ir.PrimType)
_EVALUATED = ir.Var, tirx.IntImm, tirx.FloatImm
_UNKNOWN: Any = object()


@functools.lru_cache(maxsize=4096)
def integer(value: int, dtype: str = "int32") -> Expr:
    return tirx.IntImm(dtype, value)


def extern(dtype: str, function: str, *args: Expr) -> Expr:
    """A call of one of the target's functions, by its name."""
    return _call(_type(dtype), _EXTERN, (function, *args), None, (), None)


def pure_extern(dtype: str, function: str, *args: Expr) -> Expr:
    return _call(_type(dtype), _PURE_EXTERN, (function, *args), None, (), None)


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def converted(x: Expr, element: str) -> Expr:
    """A number or a vector of them."""
    before, by, lanes = dtype_of(x).partition("x")
    return x if before == element else tirx.Cast(element + by + lanes, x)


@dataclass
class _Scope:
    statements: list[Any] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    iterations: int = 0


class Array:
    """A flat TIR buffer. Reading gives an expression, and assigning writes a statement."""

    def __init__(self, writer: "Writer", buffer: Any) -> None:
        self.writer, self.buffer = writer, buffer

    def __getitem__(self, position: Integer) -> Expr:
        return tirx.BufferLoad(self.buffer, [self.writer.offset(position)])

    def __setitem__(self, position: Integer, value: Expr) -> None:
        self.writer.emit(tirx.BufferStore(self.buffer, value, [self.writer.offset(position)]))


class Writer:
    """An Index becomes an `offset`, which has as many bits as it needs, or an `index`, which is int32."""

    def __init__(self) -> None:
        self._large: Kernel | None = None
        self._has_int64 = True
        self._scopes = [_Scope()]
        self._known: dict[Hashable, Any] = {}
        self._declarations: list[Any] = []
        self._serials = itertools.count()
        # Applied to each value that is bound, for a code generator that must not look inside.
        self.seal: Callable[[Expr], Expr] = lambda value: value

    def serve(self, kernel: Kernel, has_int64: bool = True) -> None:
        """What is written from here on belongs to this kernel."""
        is_large = any(node.type.size > SHORT_REACH for node in kernel.nodes)
        self._large, self._has_int64 = kernel if is_large else None, has_int64

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._serials)}"

    def emit(self, statement: Any) -> None:
        self._scopes[-1].statements.append(statement)

    def let(self, value: Expr) -> Expr:
        """Evaluates `value` here, once."""
        if type(value) in _EVALUATED:
            return value
        var = _var(self.name("x"), value.ty, None)
        self.emit(_bind(var, self.seal(value), None))
        return var

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key in a scope that is still open, or else what it gives now."""
        if (made := self._known.get(key, _UNKNOWN)) is _UNKNOWN:
            made = self._known[key] = make()
            self._scopes[-1].keys.append(key)
        return made

    def array(self, size: int, dtype: str = "float32", scope: str = "local", stem: str = "") -> Array:
        """Uninitialised memory of the thread ("local") or block ("shared"), for the whole function."""
        buffer = tirx.decl_buffer((size,), dtype, self.name(stem or scope), scope=scope, layout=None)
        self._declarations.append(tirx.AllocBuffer(buffer))
        return Array(self, buffer)

    def view(self, pointer: Expr, size: int, dtype: str) -> Array:
        """The memory behind a pointer that is known when the function starts."""
        buffer = tirx.decl_buffer((size,), dtype, self.name("view"), layout=None)
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return Array(self, buffer)

    @contextmanager
    def scope(self, wrap: Callable[[Any], Any], trips: int = 1) -> Iterator[None]:
        """Gathers statements, and emits what `wrap` makes of them."""
        self._scopes.append(_Scope())
        yield
        inner = self._scopes.pop()
        for key in inner.keys:
            self._known.pop(key, None)
        self._scopes[-1].iterations += trips * inner.iterations
        if inner.statements:
            self.emit(wrap(_sequence(inner.statements)))

    @contextmanager
    def loop(self, stop: Integer, start: Integer = 0, kind: str = "serial") -> Iterator[Index]:
        """range(start, stop), where `kind` may also be "unrolled", "vectorized", or "rolled" for never."""
        first, count = Index.of(start), Index.of(stop) - start
        if count.lo == count.hi == 1:
            with self.scope(lambda body: body):
                yield first
            return
        var, extent = tirx.Var(self.name("trip"), "int32"), self.index(count)
        kind, notes = ("serial", {"disable_unroll": True}) if kind == "rolled" else (kind, None)
        self._scopes[-1].iterations += max(count.hi, 0) + 1 if kind == "serial" else 0
        head = var, integer(0), extent, tirx.ForKind[kind.upper()]
        with self.scope(lambda body: tirx.For(*head, body, annotations=notes), max(count.hi, 0)):
            counter = Index.variable(var, max(count.hi, 1))
            last = Index.of(stop).hi - 1
            position = first + counter
            if position.hi > last >= first.lo:
                position = Index.variable(self.offset(position), last - first.lo + 1, first.lo)
            yield position

    @contextmanager
    def when(self, condition: Guard | Expr) -> Iterator[None]:
        if isinstance(condition, frozenset):
            condition = self.holds(condition) if condition else None
        with self.scope(lambda body: body if condition is None else tirx.IfThenElse(condition, body, None)):
            yield

    def width(self, index: Integer) -> str:
        """The dtype of its offset."""
        if self._large is None or Index.of(index).reach() <= SHORT_REACH:
            return "int32"
        if not self._has_int64:
            raise self._too_far()
        return "int64"

    def offset(self, index: Integer) -> Expr:
        dtype = self.width(index)
        if isinstance(index, int):
            return integer(index, dtype)
        terms = []
        for atom, c in index.terms.items():
            factor = converted(self._atom(atom), dtype) if self._large else self._atom(atom)
            terms.append(factor if c == 1 else factor * integer(c, dtype))
        if index.const or not terms:
            terms.append(integer(index.const, dtype))
        return self._sum(terms)

    def index(self, index: Integer) -> Expr:
        if self._large is None:
            return self.offset(index)
        self.counted(max(-Index.of(index).lo, Index.of(index).hi))
        return converted(self.offset(index), "int32")

    def counted(self, count: int) -> int:
        """Refuses one that int32 cannot hold."""
        if self._large and count > MAX_INDEX:
            raise self._too_far()
        return count

    def _too_far(self) -> DeviceError:
        assert self._large
        return DeviceError(
            f"{self._large.name} of {self._large.domain} would have to count past {MAX_INDEX:,} in 32 bits: "
            "use a smaller batch"
        )

    def _sum(self, terms: list[Expr]) -> Expr:
        return functools.reduce(tirx.Add, terms)

    def _atom(self, atom: Atom) -> Expr:
        if atom.kind == "expr":
            return atom.inner
        if atom.kind == "range":
            return self.offset(atom.inner)
        return self.once(atom, lambda: self._divided(atom))

    def _divided(self, atom: Atom) -> Expr:
        """Under its guard the dividend is never negative, and unsigned division is the cheaper one."""
        unsigned, operator = f"u{self.width(atom.inner)}", tirx.Div if atom.kind == "div" else tirx.Mod
        dividend = converted(self._dividend(atom), unsigned)
        result = operator(*self._matched(dividend, integer(atom.n, unsigned)))
        return self.let(converted(result, self.width(atom.reach())))

    def _dividend(self, atom: Atom) -> Expr:
        return self.offset(atom.inner)

    def _matched(self, *xs: Expr) -> list[Expr]:
        return list(xs)

    def _not_negative(self, x: Expr) -> Expr:
        return tirx.GE(*self._matched(x, integer(0, dtype_of(x).partition("x")[0])))

    def holds(self, guard: Guard) -> Expr:
        def test() -> Expr:
            tests = [self._not_negative(self.offset(slack)) for slack in sorted(guard, key=lambda i: i.key)]
            return self.let(functools.reduce(tirx.And, tests)) if tests else tirx.const(True, "bool")

        return self.once(guard, test)

    @property
    def iterations(self) -> int:
        """At most how many loop iterations one thread runs, counting each loop's last test."""
        return self._scopes[0].iterations

    def body(self) -> Any:
        return _sequence([*self._declarations, *self._scopes[0].statements])


def _sequence(statements: list[Any]) -> Any:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)
