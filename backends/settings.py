"""The settings that a kernel's template can run with, and their form as text.

Every template has `ranked(kernel, spec)`, which lists its settings, the most promising first.
"""

import dataclasses
import importlib
import json
import math
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeVar

from ..ir.device import DeviceSpec
from ..ir.kernel import Kernel
from ..ir.ops import Kind

_Settings = TypeVar("_Settings")


def template_for(kernel: Kernel, spec: DeviceSpec) -> ModuleType:
    module = "reduction" if kernel.kind is Kind.REDUCE else kernel.kind.value
    if kernel.name == "matmul" and spec.tensor_cores == "wgmma":
        both = importlib.import_module(".cuda.kernels.matmul", __package__)
        if both.accepts(kernel, spec):
            return both
    special = None
    if spec.tensor_cores and kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION):
        is_last = "channels_last" in kernel.nodes[kernel.anchors[0]].attr
        special = importlib.import_module(
            f".cuda.kernels.{'convolution' if is_last else module}", __package__
        )
    elif spec.backend == "cuda" and kernel.kind is Kind.REDUCE:
        special = importlib.import_module(".cuda.kernels.matrix_vector", __package__)
    elif spec.backend == "cpu" and kernel.kind is Kind.CONTRACTION:
        special = importlib.import_module(".cpu.kernels.thin", __package__)
        if not special.accepts(kernel, spec):
            special = importlib.import_module(".cpu.kernels.convolution", __package__)
    if special and special.accepts(kernel, spec):
        return special
    return importlib.import_module(
        f".{'cpu.kernels' if spec.backend == 'cpu' else 'gpu'}.{module}", __package__
    )


def settings_space(kernel: Kernel, spec: DeviceSpec) -> dict[str, Any]:
    """By their text: the default, and then the others in the template's order."""
    template = template_for(kernel, spec)
    default = (template.choose if spec.backend == "cpu" else template.default)(kernel, spec)
    return {as_text(dataclasses.asdict(each)): each for each in (default, *template.ranked(kernel, spec))}


def as_text(fields: Any) -> str:
    """Equal settings have equal text."""
    return json.dumps(fields, sort_keys=True)


def coordinates(settings: Any) -> list[float]:
    """Doubling a number is one step, and flipping a switch a little more."""
    fields = vars(settings).values()
    numbers = (n for field in fields for n in (field if isinstance(field, tuple) else [field]))
    return [1.5 * n if isinstance(n, bool) else math.log2(n) for n in numbers]


def distance(a: Any, b: Any) -> float:
    """The settings of two templates are as far apart as can be."""
    return math.dist(coordinates(a), coordinates(b)) if type(a) is type(b) else math.inf


def nearest_first(centre: _Settings, others: Iterable[_Settings]) -> list[_Settings]:
    return sorted(others, key=lambda each: distance(centre, each))
