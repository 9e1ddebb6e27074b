"""Scalar arithmetic that stays right in WGSL."""

from ...shaders.scalar import ShaderMath
from ...tir.writer import Writer, dtype_of, extern


def seal_bindings(writer: Writer, _blocks: int = 0) -> None:
    """TVM's WGSL generator expands and simplifies each pure value, in time exponential in their sharing.

    It leaves a call alone, and a call of no name prints as parentheses.
    """
    writer.seal = lambda value: extern(dtype_of(value), "", value)


class WgslMath(ShaderMath):
    words_only = True
