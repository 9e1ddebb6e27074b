"""Models from ONNX and PyTorch as Graphs. onnx and torch are imported only when a model is read."""

import contextlib
import importlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...ir.support.collector import collector_paused
from ...ir.support.errors import GradkilnError
from ..graph import Graph
from ..provenance import provenance_of
from .torch_release import release_of

__all__ = ["from_torch", "load_onnx"]

OLDEST_TORCH = "2.10"

# A trace replaces parts of PyTorch for the whole process. Two at once would put back each other's.
_ONE_TRACE = threading.RLock()


def _import_extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise GradkilnError(f"{package} did not load ({error}): pip install {package}") from None


def require_torch() -> None:
    version = _import_extra("torch").__version__
    if release_of(version) < release_of(OLDEST_TORCH):
        raise GradkilnError(
            f"gradkiln needs PyTorch {OLDEST_TORCH} or later, but this is {version}: pip install -U torch"
        )


@contextlib.contextmanager
def turn_to_trace() -> Iterator[None]:
    with _ONE_TRACE, collector_paused():
        yield


def load_onnx(
    path: str | os.PathLike[str],
    *,
    tied: bool | Mapping[str, bool] | None = None,
    int64_inputs: Collection[str] = (),
) -> Graph:
    """The model in an ONNX file. Its weights are parameters with their names and values.

    `tied` says whether equal weights are one where the file does not tell: for all, or by the copy's name.
    `int64_inputs` names the inputs whose values may need more than 32 bits.
    """
    _import_extra("onnx")
    from .onnx.file import read_model
    from .onnx.graph import graph_of
    from .onnx.merged import part_merged

    file = read_model(path)
    merges = part_merged(file)
    g = graph_of(file, tied, int64_inputs)
    known = provenance_of(g)
    known.parted = {name: source for name, source in merges.parted.items() if name in g._parameters}
    known.aliases |= known.parted
    known.once_constant -= {
        name for name, source in known.parted.items() if source not in known.once_constant
    }
    for name in merges.doubtful:
        known.untrainable[name] = (
            f"the ONNX file does not tell whether {name!r} is tied, or is several weights that its exporter "
            f"merged because they were equal: export with optimize=False, or call g.freeze({name!r})"
        )
    return g


def from_torch(
    module: Any,
    example_inputs: Any,
    *,
    named_sizes: Mapping[str, Mapping[int, str]] | None = None,
    int64_inputs: Collection[str] = (),
) -> Graph:
    """A `torch.nn.Module`, traced on a tensor, a tuple of arguments or a dict of keyword arguments.

    `named_sizes` says which axes may vary, as `{"input_ids": {0: "batch", 1: "seq"}}`. By default the
    first axis is "batch", if the module allows any size there. `int64_inputs` names inputs whose values may
    need more than 32 bits, besides those whose examples do.
    """
    require_torch()
    from .pytorch.graph import graph_of
    from .pytorch.saved_names import note_saved_names
    from .pytorch.short_slices import read_for_any_length
    from .pytorch.trace import trace

    with turn_to_trace():
        g = read_for_any_length(
            lambda: trace(module, example_inputs, named_sizes), lambda traced: graph_of(traced, int64_inputs)
        )
    note_saved_names(g, module)
    if hasattr(config := getattr(module, "generation_config", None), "to_diff_dict"):
        provenance_of(g).generation = config.to_diff_dict()  # type: ignore[union-attr]
    return g
