"""Layers. Each declares its parameters in a Graph when made, and adds its operators when called."""

from .adapters import lora
from .basic import Conv2d, Embedding, Linear
from .blocks import Attention, Mlp, SwiGluFfn, TransformerBlock
from .experts import MixtureOfExperts
from .norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm

__all__ = [
    "Attention",
    "BatchNorm",
    "Conv2d",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "Mlp",
    "RmsNorm",
    "SwiGluFfn",
    "TransformerBlock",
    "lora",
]
