"""Whether a trace holds where a named size is 1. PyTorch traces for 2 or more, so it misses that."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from .marks import ops

Axes = Mapping[str, Mapping[int, str]]


def size_groups(axes: Axes) -> list[list[str]]:
    """The named sizes to try at 1: each alone, and all together."""
    names = list(dict.fromkeys(size for each in axes.values() for size in each.values()))
    return [[name] for name in names] + [names] * (len(names) > 1)


def cut_to_one(examples: Mapping[str, Any], axes: Axes, ones: list[str]) -> dict[str, Any]:
    return {
        name: x[tuple(slice(1 if axes.get(name, {}).get(n) in ones else None) for n in range(x.ndim))].clone()
        for name, x in examples.items()
    }


def _telling(x: Any) -> Any:
    """Floats that are all equal, as in an example of zeros or a fresh bias, would hide a difference."""
    is_blank = x.is_floating_point() and x.numel() and bool(x.min() == x.max())
    return x + torch.rand(x.shape).to(x) if is_blank else x


class _AsTraced(torch.fx.Interpreter):
    """Fails where a call, such as `squeeze()`, drops an axis that the trace, and so the Graph, keeps."""

    def run_node(self, node: Any) -> Any:
        result, traced = super().run_node(node), node.meta.get("val")
        if isinstance(traced, torch.Tensor) and result.ndim != traced.ndim:
            raise ValueError(f"{node} lost an axis")
        return result


def _results(program: Any, inputs: Mapping[str, Any]) -> Any:
    """On copies of all that it may write to. Each tensor's draws are its own, whatever else a trace holds."""
    given, held, operands = iter(inputs.values()), program.state_dict | program.constants, []
    for spec in program.graph_signature.input_specs:
        torch.default_generator.manual_seed(zlib.crc32(str(spec.target or spec.arg.name).encode()))
        if spec.kind is InputKind.PARAMETER:
            operands.append(_telling(held[spec.target]))
        elif spec.kind is InputKind.USER_INPUT:
            operands.append(_telling(next(given).clone()))
        else:
            operands.append(held[spec.target].clone())
    torch.default_generator.manual_seed(0)
    return _AsTraced(program.graph_module).run(*operands, enable_io_processing=False)


def same_results(fixed: Any, varying: Any, inputs: Mapping[str, Any]) -> bool:
    """Another path may be a mere short cut, as where attention leaves out the causal mask of one token."""
    if varying.graph.find_nodes(op="call_function", target=ops.enter_scan.default):
        return False  # The trace would run only the first trip.
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            for wanted, found in zip(_results(fixed, inputs), _results(varying, inputs), strict=True):
                scale = wanted.double().nan_to_num(0, 0, 0).abs().max().item()
                torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * scale, equal_nan=True)
    except (AssertionError, RuntimeError, IndexError, ValueError):
        return False
    return True
