"""The elementary functions, which each back end prints once as functions so that kernels stay short.

Vulkan promises little of the built-in ones: log and sin have only an absolute error bound, sin none at all
beyond pi, and special values are undefined. Of those, these use only exp2.
"""

import re

from tvm import tirx

from ..tir.rarer_functions import RarerMath
from ..tir.writer import Expr, Writer, extern
from .scalar import LOG2_E, PREFIX, ShaderMath

_CALL = re.compile(rf"\b{PREFIX}(\w+)")


class FunctionMath(RarerMath, ShaderMath):
    regroups = True

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self.call("fma", a, b, c)

    def exp_near_zero(self, r: Expr, n: Expr, tiny: float) -> Expr:
        """Changing the base in between keeps a driver from merging `tiny` into the factor that made r."""
        return self.call("exp2", self.fma(r, self.real(LOG2_E), self.mul(n, self.real(tiny * LOG2_E))))

    def rough_exp(self, x: Expr) -> Expr:
        return self.call("exp2", self.mul(self.call("min", x, self.real(40)), self.real(LOG2_E)))


def functions_called(kernel: str) -> list[str]:
    return sorted(set(_CALL.findall(kernel)))


def write_function(name: str, writer: Writer, m: FunctionMath) -> str:
    """Gives the parameters, a letter each. TVM prints only kernels, so they and `return` are calls."""
    parameters = "ab" if name in ("pow", "atan2", "fmod") else "a"
    args = [writer.let(extern("float32", f"GIVEN_{p}")) for p in parameters]
    y = getattr(m, name)(*args)
    if name in ("exp", "tanh", "erf"):
        # Their bounds may drop a NaN under fast math.
        y = m.from_bits(m.select(m.is_nan(args[0]), m.to_bits(args[0]), m.to_bits(y)))
    writer.emit(tirx.Evaluate(extern("float32", "return", y)))
    return parameters
