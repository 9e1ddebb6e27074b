"""Object files from TVM's LLVM generator. No C compiler is involved."""

import functools
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from .host import InstructionSet
from .kernels import routines
from .runtime import pool

_TVM_FFI_INT = 1


def _triple(isa: InstructionSet) -> str:
    return f"{isa.machine}-apple-darwin" if platform.system() == "Darwin" else f"{isa.machine}-linux-gnu"


def _object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gradkiln-") as folder:
        path = Path(folder, "code.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def llvm_module(functions: Sequence[Any], isa: InstructionSet) -> Any:
    """The templates write flat, vectorised TIR, so none of TVM's lowering passes is needed."""
    target = tvm.target.Target({"kind": "llvm", "mtriple": _triple(isa), "mcpu": isa.cpu, "opt-level": 1})
    module = tvm.IRModule({str(function.attrs["global_symbol"]): function for function in functions})
    return tvm.get_global_func("target.build.llvm")(module, target)


def from_tir(functions: Sequence[Any], isa: InstructionSet) -> bytes:
    return _object_code(llvm_module(functions, isa))


def _from_llvm(source: str, isa: InstructionSet) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gradkiln-") as folder:
        path = Path(folder, "code.ll")
        path.write_text(f'source_filename = "gradkiln"\ntarget triple = "{_triple(isa)}"\n{source}')
        return _object_code(tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll"))


@functools.cache
def thread_pool(isa: InstructionSet) -> bytes:
    return _from_llvm(pool.source(isa.machine), isa)


@functools.cache
def routine(name: str, isa: InstructionSet) -> bytes:
    return from_tir([routines.WRITERS[name](isa)], isa)


def directory(names: Sequence[str], isa: InstructionSet) -> bytes:
    """The loader finds only TVM-FFI functions, so each name gets one that returns its address."""
    entries = (
        f"declare void @{name}()\n"
        f"define i32 @__tvm_ffi_{name}(ptr %self, ptr %args, i32 %count, ptr %result) nounwind {{\n"
        f"  store i64 {_TVM_FFI_INT}, ptr %result\n"
        "  %value = getelementptr i64, ptr %result, i64 1\n"
        f"  store ptr @{name}, ptr %value\n"
        "  ret i32 0\n"
        "}\n"
        for name in names
    )
    return _from_llvm("".join(entries), isa)
