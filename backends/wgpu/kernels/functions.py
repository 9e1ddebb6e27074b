"""The elementary functions as WGSL functions."""

import functools
import re

import tvm

from ...gpu.launch import kernel_function
from ...shaders.functions import FunctionMath, functions_called, write_function
from ...shaders.scalar import PREFIX
from ...tir.writer import Writer
from .scalar import seal_bindings

_BODY = re.compile(r"  let x0 .*return\(.*?;\n", re.DOTALL)


@functools.cache
def _definition(name: str) -> str:
    writer = Writer()
    seal_bindings(writer)
    parameters = write_function(name, writer, FunctionMath(writer))
    target = tvm.target.Target("webgpu")
    module = tvm.IRModule({name: kernel_function([], writer.body(), "kernel", target)})
    (body,) = _BODY.findall(tvm.get_global_func("target.build.webgpu")(module, target).inspect_source("wgsl"))
    body = re.sub(r"GIVEN_(\w)\(\)", r"\1", body)
    return f"fn {PREFIX}{name}({', '.join(f'{p}: f32' for p in parameters)}) -> f32 {{\n{body}}}"


def link(kernel: str) -> str:
    """The kernel's source, followed by the functions that it calls."""
    return "\n".join([kernel, *map(_definition, functions_called(kernel))])
