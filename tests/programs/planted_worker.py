"""A tuning worker whose first few candidates of each kernel are faulty, and look the fastest.

Its clock moves only by what each candidate is said to take, so the machine's load decides nothing.
"""

import dataclasses
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

from gradkiln.backends import settings_space
from gradkiln.ir.kernel import Kernel
from gradkiln.ir.support.errors import DeviceError
from gradkiln.tools.tune import bench, measurer, worker

# By place in the kernel's space. The default comes first.
FATES = ("default", "wrong", "crash", "hang", "no compile", "compiler crash")
SECONDS_PER_CALL = {"default": 2e-3, "good": 5e-4}
FAULTY_SECONDS_PER_CALL = 1e-4


def hang_mark(pid):
    """The file that a worker makes as it begins to hang."""
    return Path(f"hanging-{pid}")


def plant():
    real_compile, real_placed, real_open = worker.Compiler.compile, measurer.Code.placed, measurer.open_device
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def compile(self, launch, settings):
        (kernel,) = launch
        place = list(settings_space(kernel, self._spec)).index(settings[0]) if settings[0] else 0
        fate = FATES[place] if place < len(FATES) else "good"
        if fate == "no compile":
            raise RuntimeError("planted")
        if fate == "compiler crash":
            os.kill(os.getpid(), signal.SIGTERM)
        if fate == "wrong":
            nodes = tuple(node._replace(op="max") if node.op == "sum" else node for node in kernel.nodes)
            launch = (Kernel(nodes, kernel.inputs, kernel.outputs),)
        code = real_compile(self, launch, settings)
        return code._replace(kernel=dataclasses.replace(code.kernel, name=f"{code.kernel.name}/{fate}"))

    def placed(self, binary):
        name, fate = self.kernel.name.split("/")
        code = dataclasses.replace(real_placed(self, binary), name=name)
        object.__setattr__(code, "fate", fate)
        return code

    def open_device(name):
        device = real_open(name)
        real_record = device.record

        def record(calls):
            replay, fate = real_record(calls), calls[0].code.fate

            def run():
                if fate == "crash":
                    os.kill(os.getpid(), signal.SIGTERM)
                if fate == "hang":
                    hang_mark(os.getpid()).touch()
                    time.sleep(3600)
                clock.now += SECONDS_PER_CALL.get(fate, FAULTY_SECONDS_PER_CALL) * len(calls)
                replay()

            return run

        def record_timed(calls):
            raise DeviceError("no timestamps")

        device.record, device.record_timed = record, record_timed
        return device

    worker.Compiler.compile, measurer.Code.placed, measurer.open_device = compile, placed, open_device
    bench.time = clock


if __name__ == "__main__":
    plant()
    worker.main()
