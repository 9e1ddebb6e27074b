"""Layers. Each declares its parameters in a Graph when made, and adds its operators when called."""

from .adapters import lora
from .basic import Conv2d, Embedding, Linear
from .blocks import Attention, Mlp, SwiGluFfn, TransformerBlock
from .experts import MixtureOfExperts
from .norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from .packing import packed
from .recurrent import Gru, Lstm

__all__ = [
    "Attention",
    "BatchNorm",
    "Conv2d",
    "Embedding",
    "GroupNorm",
    "Gru",
    "LayerNorm",
    "Linear",
    "Lstm",
    "MixtureOfExperts",
    "Mlp",
    "RmsNorm",
    "SwiGluFfn",
    "TransformerBlock",
    "lora",
    "packed",
]
