"""Further functions of floats, element by element. Rounding has a gradient of zero."""

from typing import TYPE_CHECKING

from ..recorder import Recorder, operator
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


class Functions(Recorder):
    @operator
    def expm1(self, x: Operand) -> Tensor:
        """`exp(x) - 1`, precise near zero."""
        return self._emit("expm1", self._float(x))

    @operator
    def log1p(self, x: Operand) -> Tensor:
        """`log(1 + x)`, precise near zero."""
        return self._emit("log1p", self._float(x))

    @operator
    def tan(self: "Graph", x: Operand) -> Tensor:
        """The tangent."""
        return self.sin(x) / self.cos(x)

    @operator
    def asin(self, x: Operand) -> Tensor:
        """The inverse sine."""
        return self._emit("asin", self._float(x))

    @operator
    def acos(self, x: Operand) -> Tensor:
        """The inverse cosine."""
        return self._emit("acos", self._float(x))

    @operator
    def atan(self, x: Operand) -> Tensor:
        """The inverse tangent."""
        return self.atan2(x, 1.0)

    @operator
    def atan2(self, y: Operand, x: Operand) -> Tensor:
        """The angle of the point (x, y), from -pi to pi. Its gradient at the origin is 0."""
        return self._emit("atan2", self._float(y), self._float(x))

    @operator
    def sinh(self, x: Operand) -> Tensor:
        """The hyperbolic sine."""
        return self._emit("sinh", self._float(x))

    @operator
    def cosh(self, x: Operand) -> Tensor:
        """The hyperbolic cosine."""
        return self._emit("cosh", self._float(x))

    @operator
    def asinh(self, x: Operand) -> Tensor:
        """The inverse hyperbolic sine."""
        return self._emit("asinh", self._float(x))

    @operator
    def acosh(self, x: Operand) -> Tensor:
        """The inverse hyperbolic cosine."""
        return self._emit("acosh", self._float(x))

    @operator
    def atanh(self, x: Operand) -> Tensor:
        """The inverse hyperbolic tangent."""
        return self._emit("atanh", self._float(x))

    @operator
    def sign(self, x: Operand) -> Tensor:
        """-1, 0 or 1, and NaN for a NaN."""
        return self._emit("sign", self._float(x))

    @operator
    def floor(self, x: Operand) -> Tensor:
        """The largest whole number that is not above `x`."""
        return self._emit("floor", self._float(x))

    @operator
    def ceil(self, x: Operand) -> Tensor:
        """The smallest whole number that is not below `x`."""
        return -self.floor(-self._float(x))

    @operator
    def round(self, x: Operand) -> Tensor:
        """The nearest whole number. Ties go to the even one."""
        return self._emit("round", self._float(x))

    @operator
    def trunc(self: "Graph", x: Operand) -> Tensor:
        """`x` without its fraction."""
        x = self._float(x)
        return self.where(x < 0.0, self.ceil(x), self.floor(x))

    @operator
    def fmod(self, a: Operand, b: Operand) -> Tensor:
        """The exact remainder of `a / b`, with the sign of `a`."""
        return self._emit("fmod", self._float(a), self._float(b))

    def _stops_short(self, rest: Tensor, b: Tensor) -> Tensor:
        """Whether a division towards zero that leaves `rest` ends above the floor."""
        return ((rest < 0.0) & (b > 0.0)) | ((rest > 0.0) & (b < 0.0))

    @operator
    def remainder(self: "Graph", a: Operand, b: Operand) -> Tensor:
        """Python's `a % b`, which has the sign of `b`."""
        b = self._float(b)
        rest = self.fmod(a, b)
        return self.where(self._stops_short(rest, b), rest + b, rest)

    @operator
    def floor_divide(self: "Graph", a: Operand, b: Operand) -> Tensor:
        """Python's `a // b`. Unlike `floor(a / b)`, it is not misled where the quotient rounds up."""
        a, b = self._float(a), self._float(b)
        rest = self.fmod(a, b)
        whole = self.round((a - rest) / b) - self.cast(self._stops_short(rest, b), "float32")
        return self.stop_gradient(self.where(self.equal(b, 0.0), a / b, whole))
