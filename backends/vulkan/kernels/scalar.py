"""Scalar arithmetic in GLSL's words."""

from tvm import tirx

from ...shaders.scalar import LOG2_E, ShaderMath
from ...tir.writer import Expr, Writer, dtype_of, extern, pure_extern


class GlslMath(ShaderMath):
    def __init__(self, writer: Writer, subgroup_size: int = 0) -> None:
        super().__init__(writer)
        self.subgroup_size = max(subgroup_size, 1)

    def shuffle(self, x: Expr, mask: int) -> Expr:
        return self.let(extern(dtype_of(x), "subgroupShuffleXor", x, self.unsigned(mask)))

    def from_bits(self, bits: Expr) -> Expr:
        return pure_extern("float32", f"{dtype_of(bits).removesuffix('32')}BitsToFloat", bits)

    def to_bits(self, x: Expr, dtype: str = "uint32") -> Expr:
        name = dtype.removesuffix("32")
        # Between integers GLSL's conversion keeps the bits. TVM would take its own to keep the sign.
        return pure_extern(dtype, f"floatBitsTo{name.title()}" if dtype_of(x) == "float32" else name, x)

    def select(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        """With a bool, mix does no arithmetic. glslang would make a branch of C's operator."""
        return pure_extern(dtype_of(a), "mix", b, a, condition)

    def remainder(self, a: Expr, b: Expr) -> Expr:
        """GLSL leaves that of a negative number undefined."""
        a, b = self.let(a), self.let(b)
        return tirx.Sub(a, tirx.Mul(self.div(a, b), b))

    def exp(self, x: Expr) -> Expr:
        return self.call("exp2", self.mul(x, self.real(LOG2_E))) if self.coarse else super().exp(x)

    def call(self, function: str, *args: Expr) -> Expr:
        return (
            pure_extern("float32", "roundEven", *args)
            if function == "rint"
            else super().call(function, *args)
        )
