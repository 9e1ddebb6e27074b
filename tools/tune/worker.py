"""The main program of a worker process: it answers each request with a result or a failure.

Only a compiler imports TVM, so the measurer starts again quickly after a candidate has ended it.
"""

import copy
import os
import pickle
import sys
import threading
import time
from typing import Any

from ...backends import compile_launches, settings_space
from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Launch
from ...ir.plan import ExecutionPlan
from ...ir.support.errors import CompileError
from ...ir.support.imports import import_compiler
from ...train.build.variants import apply_variant
from . import bench, samples
from .measurer import Code, Measurer
from .workers import send


class Compiler:
    """Does what needs no device."""

    def __init__(self, spec: DeviceSpec, kept: dict[str, Any]) -> None:
        self._spec, self._kept = spec, kept
        if not spec.is_processor and hasattr(os, "nice"):
            # The measurer runs beside it, and comes first.
            os.nice(5)
        import_compiler()
        compile_launches([], spec)

    def plan(self, variant: str) -> tuple[ExecutionPlan, list[Launch], float]:
        """The step's plan without its code, the launches that are to fill it, and the seconds taken."""
        import tvm

        from ...passes.pipeline import run_passes
        from ...passes.plan.planning import draft_plan

        module, context = copy.deepcopy(self._kept["step"])
        apply_variant(variant, context)
        plan, launches = draft_plan(run_passes(tvm.ir.load_json(module), context), context)
        return plan, launches, sum(context.record.seconds.values())

    def compile(self, launch: Launch, settings: list[str]) -> Code:
        """An empty text stands for a kernel's default."""
        chosen = {kernel.key: text for kernel, text in zip(launch, settings, strict=True) if text}
        if any(k.key in chosen and chosen[k.key] not in settings_space(k, self._spec) for k in launch):
            raise CompileError("the template has no such settings")
        (binary,), (code,) = compile_launches([launch], self._spec, chosen)
        return Code(binary, code)

    def reference(self, kernel: Kernel) -> list[bytes]:
        return samples.reference(kernel)


def _end_with(parent: int) -> None:
    """A worker that hangs would otherwise outlive a tuner that was killed."""
    if sys.platform == "win32":
        # There a process keeps the number of a parent that has gone.
        import _winapi

        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # Whatever a library prints must stay out of the replies.
    os.dup2(2, 1)
    kept: dict[str, Any] = {}
    server: Compiler | Measurer | None = None
    while True:
        try:
            method, *args = pickle.load(requests)
        except EOFError:
            return
        try:
            result = None
            if server is None:
                spec, device = args
                server = Compiler(spec, kept) if method == "compiler" else Measurer(spec, device, kept)
            elif method == "keep":
                kept.update(args)
            else:
                result = getattr(server, method)(*args)
            reply: dict[str, Any] = {"result": result}
        except Exception as error:
            text = str(error) if isinstance(error, bench.Wrong) else f"{type(error).__name__}: {error}"
            # After any failure on a device, neither its context nor its memory can be trusted.
            reply = {"failure": " ".join(text.split())[:300], "spoilt": isinstance(server, Measurer)}
        send(replies, reply)


if __name__ == "__main__":
    main()
