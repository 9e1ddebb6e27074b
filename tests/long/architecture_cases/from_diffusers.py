"""Denoisers and autoencoders of `diffusers`, each with the squared error that it is trained by."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .cases import ROWS, Case, Inputs, WithLoss, classes, images, padding_mask

_LEVELS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_BLOCKS = {"sample_size": 8, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
_CODER = _LEVELS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}


def _denoising(model: Any, noise: Any, **inputs: Any) -> Any:
    return torch.nn.functional.mse_loss(model(**inputs).sample, noise)


def _variational(model: Any, sample: Any, noise: Any) -> Any:
    posterior = model.encode(sample).latent_dist
    decoded = model.decode(posterior.mean + posterior.std * noise).sample
    return torch.nn.functional.mse_loss(decoded, sample) + 0.01 * posterior.kl().mean()


def _quantised(model: Any, sample: Any) -> Any:
    decoded = model(sample)
    return torch.nn.functional.mse_loss(decoded.sample, sample) + decoded.commit_loss.mean()


def _noisy(name: str, channels: int, predicted: int) -> Inputs:
    return {name: images(8, channels), "timestep": classes() * 7 + 1, "noise": images(8, predicted)}


def _prompt() -> Inputs:
    return {"encoder_hidden_states": torch.randn(ROWS, 6, 16), "encoder_attention_mask": padding_mask(6)}


def _make(
    name: str, loss: Callable[..., Any], inputs: Callable[[], Inputs], **sizes: Any
) -> tuple[Any, Inputs]:
    import diffusers

    return WithLoss(getattr(diffusers, name)(**sizes), loss), inputs()


def _case(name: str, *args: Any, **sizes: Any) -> tuple[str, Case]:
    return name, Case("diffusion", "diffusers", functools.partial(_make, name, *args, **sizes))


CASES = dict(
    [
        _case(
            "UNet2DModel",
            _denoising,
            lambda: _noisy("sample", 3, 3),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            **_LEVELS,
        ),
        _case(
            "UNet2DConditionModel",
            _denoising,
            lambda: _noisy("sample", 4, 4) | _prompt(),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **_LEVELS,
        ),
        _case(
            "DiTTransformer2DModel",
            _denoising,
            lambda: _noisy("hidden_states", 4, 4) | {"class_labels": classes()},
            **_BLOCKS,
        ),
        _case(
            "PixArtTransformer2DModel",
            _denoising,
            lambda: _noisy("hidden_states", 4, 8) | _prompt(),
            cross_attention_dim=16,
            **_BLOCKS,
        ),
        _case(
            "SD3Transformer2DModel",
            _denoising,
            lambda: (
                _noisy("hidden_states", 16, 16)
                | {
                    "encoder_hidden_states": torch.randn(ROWS, 6, 12),
                    "pooled_projections": torch.randn(ROWS, 10),
                }
            ),
            joint_attention_dim=12,
            caption_projection_dim=16,
            pooled_projection_dim=10,
            **(_BLOCKS | {"num_layers": 2}),
        ),
        _case("AutoencoderKL", _variational, lambda: {"sample": images(8), "noise": images(4, 4)}, **_CODER),
        _case("VQModel", _quantised, lambda: {"sample": images(8)}, num_vq_embeddings=11, **_CODER),
    ]
)
