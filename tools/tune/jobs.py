"""The tuner's view of its workers: plans, compiled launches and measurements, all under one deadline."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from ...backends.cpu.host import thread_count
from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Launch
from ...ir.plan import ExecutionPlan
from ...passes.plan.ordering import busy_us
from .workers import Failure, OutOfTime, Pool, result, wait

Needs = dict[str, Any]

# For work that no candidate's code has a part in, and that the deadline alone should end.
UNHURRIED = 3600.0

_MOST_COMPILERS = 24
# The least and the most seconds after which a candidate counts as hung.
_PATIENCE = 2.0, 10.0


class Plan:
    """A step as one variant of the passes made it, before any code."""

    def __init__(self, variant: str, reply: tuple[ExecutionPlan, list[Launch], float]) -> None:
        self.variant = variant
        self.outline, self.launches, self.seconds = reply
        self.order = [self.launches[dispatch.kernel] for dispatch in self.outline.dispatches]
        self.counts = Counter(kernel for launch in self.order for kernel in launch)

    def same_as(self, other: "Plan") -> bool:
        return self.order == other.order and self.outline.buffers == other.outline.buffers

    def modelled_us(self, spec: DeviceSpec) -> float:
        return len(self.order) * spec.launch_us + sum(n * busy_us(k, spec) for k, n in self.counts.items())


class Setup(NamedTuple):
    """A plan, and the text of the settings of those kernels that leave their defaults."""

    plan: Plan
    settings: Mapping[str, str]

    def changed(self, settings: Mapping[str, str]) -> "Setup":
        merged = {**self.settings, **settings}
        return Setup(self.plan, {k.key: merged[k.key] for k in self.plan.counts if merged.get(k.key)})


class JobPool:
    """`exclusive` says that the device is the processor, so that nothing may compile while it measures."""

    def __init__(self, spec: DeviceSpec, device: str | None, budget: float, deadline: float) -> None:
        self.spec, self.budget, self.deadline = spec, budget, deadline
        self.exclusive = spec.is_processor
        cores = thread_count()
        count = cores if self.exclusive else max(cores - 2, 1)
        self.compilers = Pool("compiler", min(count, _MOST_COMPILERS), spec)
        self._measurer = Pool("measurer", 1, spec, device)
        # A Vulkan driver compiles a kernel when it is loaded or first run.
        self.patience = min(max(budget / 15, _PATIENCE[0]), _PATIENCE[1])
        self.patience *= 3 if spec.runs_shaders else 1
        self.step: Needs = {}
        self.state: Needs = {}
        self._codes: dict[str, Future[Any]] = {}

    def close(self) -> None:
        self._measurer.close()
        self.compilers.close()

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def plan(self, variant: str) -> Future[Any]:
        return self.compilers.submit("plan", variant, patience=UNHURRIED, needs=self.step)

    def code(self, launch: Launch, settings: Mapping[str, str]) -> Future[Any]:
        name = code_name(launch, settings)
        if name not in self._codes or self._codes[name].cancelled():
            texts = [settings.get(kernel.key, "") for kernel in launch]
            patience = (10 + 2 * self.patience) * len(launch) if any(texts) else UNHURRIED
            self._codes[name] = self.compilers.submit("compile", launch, texts, patience=patience)
        return self._codes[name]

    def codes(self, setup: Setup) -> list[Future[Any]]:
        return [self.code(launch, setup.settings) for launch in setup.plan.launches]

    def forget(self, kernel: Kernel, text: str) -> None:
        self._codes.pop(code_name((kernel,), {kernel.key: text}), None)

    def measure(self, method: str, *args: Any, patience: float, needs: Needs | None = None) -> Any:
        if self.exclusive:
            self.compilers.settle(self.deadline)
        if self.left() <= 0:
            raise OutOfTime
        return result(self._measurer.submit(method, *args, patience=patience, needs=needs), self.deadline)

    def preload(self, jobs: Sequence[Future[Any]]) -> None:
        """Lets a driver that compiles what it loads work on several codes at once."""
        if self.spec.runs_shaders and len(jobs) > 1 and wait(jobs, self.deadline):
            codes = [job.result() for job in jobs if not job.exception()]
            # Whichever is at fault fails again alone.
            with suppress(Failure):
                self.measure("preload", codes, patience=self.patience * (1 + len(codes) / 16))

    def on_bench(self, method: str, launch: Launch, wanted: Any, *args: Any, extra: float = 0) -> Any:
        """Calls the measurer with a launch's bench. `wanted` is the reference's outputs, if there are any."""
        name = f"bench {code_name(launch, {})} against {'float64' if wanted else 'default'}"
        default = result(self.code(launch, {}), self.deadline)
        # The bench may have to be set up first.
        extra += sum(type.nbytes for kernel in launch for type in kernel.operands) / 20e6
        needs = {name: (launch, default, wanted)}
        return self.measure(method, name, *args, patience=self.patience * len(launch) + extra, needs=needs)

    def compare(self, setups: Sequence[Setup], rounds: int, seconds: float, patience: float) -> Any:
        """Samples of each step's time in microseconds, taken in turns."""
        steps, needs = self._steps(setups)
        # A busy host would blur the small differences that are looked for here.
        self.compilers.settle(self.deadline)
        return self.measure("compare", steps, rounds, seconds, patience=patience, needs=needs)

    def check_variant(self, default: Setup, other: Setup, patience: float) -> None:
        steps, needs = self._steps([default, other])
        self.measure("check_variant", steps, patience=patience, needs=needs)

    def _steps(self, setups: Sequence[Setup]) -> tuple[list[list[str]], Needs]:
        """Each as the names of its plan and its code, and what those names stand for."""
        needs, steps = dict(self.state), []
        for setup in setups:
            names = [f"plan {setup.plan.variant}"]
            needs[names[0]] = setup.plan.outline
            for launch, code in zip(setup.plan.launches, self.codes(setup), strict=True):
                names.append(code_name(launch, setup.settings))
                needs[names[-1]] = result(code, self.deadline)
            steps.append(names)
        return steps, needs


def code_name(launch: Launch, settings: Mapping[str, str]) -> str:
    return " ".join(kernel.key + settings.get(kernel.key, "") for kernel in launch)
