"""Every Graph method beside its PyTorch meaning, at sizes that are 1, odd and prime."""

import functools

from .images import images, resizing, volumes
from .layers import attention, attention_oracle, losses, matmul, norm
from .ordering import cumulative, einsum, indexing, ordering
from .pieces import Draw
from .pointwise import functions, pointwise
from .shapes import reduce, shape, views

__all__ = ["GROUPS", "SIZES", "Draw", "attention_oracle", "cases"]

SIZES = {"one": (1, 1, 1), "odd": (3, 9, 15), "prime": (2, 7, 37)}
GROUPS = {
    group.__name__: group
    for group in (
        *(pointwise, functions, shape, views, reduce, matmul, norm, attention),
        *(images, volumes, resizing, losses, ordering, cumulative, indexing, einsum),
    )
}


@functools.cache
def cases(group, size):
    return list(GROUPS[group](Draw(f"{group} {size}"), *SIZES[size]))
