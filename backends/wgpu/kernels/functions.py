"""The elementary functions, printed once each as WGSL functions so that kernels stay short.

Vulkan promises little of the built-in ones: log and sin have only an absolute error bound, sin none at all
beyond pi, and special values are undefined. Of those, these use only exp2.
"""

import functools
import math
import re

import tvm
from tvm import tirx

from ...gpu.launch import kernel_function
from ...tir.rarer_functions import RarerMath
from ...tir.writer import Expr, Writer, extern
from .scalar import PREFIX, WgslMath, seal_bindings

_LOG2_E = 1 / math.log(2)
_CALL = re.compile(rf"\b{PREFIX}(\w+)")
_BODY = re.compile(r"  let x0 .*return\(.*?;\n", re.DOTALL)


class _Body(RarerMath, WgslMath):
    regroups = True

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self.call("fma", a, b, c)

    def exp_near_zero(self, r: Expr, n: Expr, tiny: float) -> Expr:
        """Changing the base in between keeps a driver from merging `tiny` into the factor that made r."""
        return self.call("exp2", self.fma(r, self.real(_LOG2_E), self.mul(n, self.real(tiny * _LOG2_E))))

    def rough_exp(self, x: Expr) -> Expr:
        return self.call("exp2", self.mul(self.call("min", x, self.real(40)), self.real(_LOG2_E)))


@functools.cache
def _definition(name: str) -> str:
    """TVM prints only kernels, so this is cut from one in which the parameters and `return` are calls."""
    writer, parameters = Writer(), "ab" if name in ("pow", "atan2", "fmod") else "a"
    seal_bindings(writer)
    m, args = _Body(writer), [writer.let(extern("float32", f"GIVEN_{p}")) for p in parameters]
    y = getattr(m, name)(*args)
    if name in ("exp", "tanh", "erf"):
        # Their bounds may drop a NaN under fast math.
        y = m.from_bits(m.select(m.is_nan(args[0]), m.to_bits(args[0]), m.to_bits(y)))
    writer.emit(tirx.Evaluate(extern("float32", "return", y)))
    target = tvm.target.Target("webgpu")
    module = tvm.IRModule({name: kernel_function([], writer.body(), "kernel", target)})
    (body,) = _BODY.findall(tvm.get_global_func("target.build.webgpu")(module, target).inspect_source("wgsl"))
    body = re.sub(r"GIVEN_(\w)\(\)", r"\1", body)
    return f"fn {PREFIX}{name}({', '.join(f'{p}: f32' for p in parameters)}) -> f32 {{\n{body}}}"


def link(kernel: str) -> str:
    """The kernel's source, followed by the functions that it calls."""
    return "\n".join([kernel, *map(_definition, sorted(set(_CALL.findall(kernel))))])
