"""Whole networks. Each is a layer with a configuration, whose defaults are a well-known size."""

from .language import GPT2, SMOLLM2_135M, Gpt2, Gpt2Config, Llama, LlamaConfig
from .mamba import MAMBA_130M, Mamba, MambaConfig
from .resnet import RESNET18, RESNET50, ResNet, ResNetConfig
from .unet import SMALL_UNET, UNet, UNetConfig

__all__ = [
    "GPT2",
    "MAMBA_130M",
    "RESNET18",
    "RESNET50",
    "SMALL_UNET",
    "SMOLLM2_135M",
    "Gpt2",
    "Gpt2Config",
    "Llama",
    "LlamaConfig",
    "Mamba",
    "MambaConfig",
    "ResNet",
    "ResNetConfig",
    "UNet",
    "UNetConfig",
]
