"""Which ONNX operators are read, and how.

A converter takes a Node and gives a value or a tuple of them. Where it gives None, or there is none, the
standard's own definition of the operator serves.
"""

from ..node import Converter
from . import indexing, layers, pointwise, products, recurrent, reductions, sampling, shapes, sources, windows

CONVERTERS: dict[str, Converter] = {
    op: convert
    for topic in (
        indexing,
        layers,
        pointwise,
        products,
        recurrent,
        reductions,
        sampling,
        shapes,
        sources,
        windows,
    )
    for op, convert in topic.CONVERTERS.items()
}
