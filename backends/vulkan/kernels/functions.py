"""The elementary functions as GLSL functions."""

import functools
import re
from typing import Any

import tvm

from ...gpu.c_source import c_source
from ...gpu.launch import kernel_function
from ...shaders.functions import FunctionMath, write_function
from ...shaders.scalar import PREFIX
from ...tir.writer import Writer
from ..glsl import translate
from .scalar import GlslMath


class _Body(FunctionMath, GlslMath):
    pass


@functools.cache
def c_target() -> Any:
    """Only its generator is used, which prints the same for every architecture."""
    return tvm.target.Target({"kind": "cuda", "arch": "sm_80"})


@functools.cache
def definition(name: str) -> str:
    """Its floats are `precise`, which forbids a driver to regroup or fuse their arithmetic."""
    writer = Writer()
    parameters = write_function(name, writer, _Body(writer))
    source = c_source(name, kernel_function([], writer.body(), "kernel", c_target()), c_target())
    body = re.sub(r"GIVEN_(\w)\(\)", r"\1", translate(source).body)
    body = re.sub(r"return(\(.*\));", r"float y = \1;\n  return y;", body).replace(
        "  float ", "  precise float "
    )
    return f"float {PREFIX}{name}({', '.join(f'float {p}' for p in parameters)}) {{\n{body}"
