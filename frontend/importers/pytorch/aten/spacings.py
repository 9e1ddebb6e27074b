"""Even spacings between tensors, which PyTorch decomposes in float64, and the places in a triangle."""

import numpy as np

from ....graph import Graph
from ....sizes import Dim, names_in
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter, each


def evenly_spaced(g: Graph, start: Tensor, end: Tensor, count: Dim) -> Tensor:
    """Each half is counted from its own end, so that both ends are exact."""
    before = g._iota(count)
    after = g.sub(count - 1, before)
    step = (end - start) / g.maximum(g.scalar(count - 1), 1.0)
    ahead, behind = start + g.cast(before, "float32") * step, end - g.cast(after, "float32") * step
    return g.where((before < after) | g.equal(before, 0), ahead, behind)


def _spaced(c: Call) -> Tensor:
    refuse_unless(c.dtype == "float32", "only floats are supported between tensors: cast the result")
    g = c.g
    start, end = (g.stop_gradient(c.tensor(name, "float32")) for name in ("start", "end"))
    x = evenly_spaced(g, start, end, c["steps"])
    return g.pow(float(c["base"]), x) if "base" in c.args else x


def _places_in_triangle(c: Call) -> np.ndarray:
    refuse_unless(not names_in((c["row"], c["col"])), "the sizes must be fixed: mask with torch.tril instead")
    places = np.tril_indices if c.target.__name__.startswith("tril") else np.triu_indices
    return np.stack(places(c["row"], c["offset"], c["col"]))


SPACINGS: dict[str, Converter] = {
    **each("linspace logspace", _spaced, "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"),
    **each("tril_indices triu_indices", _places_in_triangle),
}
