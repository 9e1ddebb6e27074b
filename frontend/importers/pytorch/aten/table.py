"""Which of PyTorch's operators are read, by name and overload. PyTorch decomposes the others into these."""

from typing import Any

import torch

from .call import Converter
from .casts import CASTS
from .composites import COMPOSITES
from .contractions import CONTRACTIONS
from .copies import COPIES
from .creation import CREATION
from .distances import DISTANCES
from .draws import DRAWS
from .float_parts import FLOAT_PARTS
from .gathers import GATHERS
from .grouped import FALLBACK, GROUPED
from .histograms import HISTOGRAMS
from .images import IMAGES
from .layers import LAYERS
from .loops import LOOPS
from .marked import MARKED
from .movement import MOVEMENT
from .ordering import ORDERING
from .pointwise import POINTWISE
from .products import PRODUCTS
from .reductions import REDUCTIONS
from .solvers import SOLVERS
from .spacings import SPACINGS
from .special import SPECIAL
from .views import VIEWS

CONVERTERS: dict[str, Converter] = {
    **CASTS,
    **COMPOSITES,
    **CONTRACTIONS,
    **COPIES,
    **CREATION,
    **DISTANCES,
    **DRAWS,
    **FLOAT_PARTS,
    **GATHERS,
    **GROUPED,
    **HISTOGRAMS,
    **IMAGES,
    **LAYERS,
    **LOOPS,
    **MARKED,
    **MOVEMENT,
    **ORDERING,
    **POINTWISE,
    **PRODUCTS,
    **REDUCTIONS,
    **SOLVERS,
    **SPACINGS,
    **SPECIAL,
    **VIEWS,
}


def converter_of(op: Any) -> Converter | None:
    if getattr(op, "namespace", "") in ("aten", "gradkiln"):
        return CONVERTERS.get(op.__name__)
    return GROUPED["grouped_mm.default"] if str(op) == f"{FALLBACK}.default" else None


def decompositions() -> Any:
    """PyTorch's own, less those of the operators that are read whole."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if converter_of(op)]:
        del table[op]
    return table
