"""Arithmetic on one element in CUDA C."""

from ...tir.scalar import Math
from ...tir.writer import Expr, dtype_of, pure_extern

# What CudaMath calls, beyond CUDA's own functions.
FUNCTIONS = r"""
__device__ __forceinline__ uint narrow_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  ushort bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  uint bits = __float_as_uint(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
#endif
}

__device__ __forceinline__ uint narrow_float16(float x) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ __forceinline__ float widen_bfloat16(uint bits) { return __uint_as_float(bits << 16); }

__device__ __forceinline__ float widen_float16(uint bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((ushort)bits));
  return x;
}

__device__ __forceinline__ float exp2_or_zero(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float coarse_sigmoidf(float x) {
  return __fdividef(1.0f, 1.0f + exp2_or_zero(-1.44269504f * x));
}

// Minimax fits of erf(x) / x and of log2(1 - erf(x)). Each is within 4e-7 of erf, relatively.
__device__ __forceinline__ float coarse_erff(float x) {
  float a = fabsf(x), s = x * x;
  float near = x * (((-0.0243893204f * s + 0.112456296f) * s - 0.376107341f) * s + 1.12837902f);
  float power = ((-0.00246954938f * a + 0.0270250688f) * a - 0.143506577f) * a - 0.923329927f;
  float far = 1.0f - exp2_or_zero((power * a - 1.62579206f) * a - 0.000342256671f);
  return a < 0.5f ? near : copysignf(far, x);
}
"""


class CudaMath(Math):
    def from_bits(self, bits: Expr) -> Expr:
        return pure_extern("float32", "__uint_as_float", bits)

    def to_bits(self, x: Expr, dtype: str = "uint32") -> Expr:
        if dtype_of(x) != "float32":
            # C++'s conversion, which keeps the bits. TVM would take its own to keep the sign.
            return pure_extern(dtype, dtype.removesuffix("32"), x)
        return self.cast(pure_extern("uint32", "__float_as_uint", x), dtype)

    def _narrow(self, x: Expr, dtype: str) -> Expr:
        return pure_extern("uint32", f"narrow_{dtype}", x)

    def _widen(self, bits: Expr, dtype: str) -> Expr:
        return pure_extern("float32", f"widen_{dtype}", bits)

    def exp(self, x: Expr) -> Expr:
        return self.call("__exp" if self.coarse else "exp", x)

    def sigmoid(self, x: Expr) -> Expr:
        return self.call("coarse_sigmoid", x) if self.coarse else super().sigmoid(x)

    def erf(self, x: Expr) -> Expr:
        return self.call("coarse_erf" if self.coarse else "erf", x)

    def call(self, function: str, *args: Expr) -> Expr:
        """By their C names, since TVM would pick the inexact intrinsic for some."""
        return pure_extern("float32", f"{function}f", *args)
