"""Work that PyTorch does for each trace, and that an import does not need."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.passes.shape_prop import _extract_tensor_metadata


@contextlib.contextmanager
def skipping_needless_work() -> Iterator[None]:
    """No tensor's memory format is worked out, and no Python code is written for a graph unless it runs."""
    without_format = functools.partial(_extract_tensor_metadata, include_contiguity=False)
    with (
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", without_format),
        _use_lazy_graph_module(True),
    ):
        yield
