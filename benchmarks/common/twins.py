"""The built-in networks in PyTorch's functions, over a dict of parameters by gradkiln's names."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]


def _layers(p: Weights, suffix: str, prefix: str = "") -> list[str]:
    return [name.removesuffix(suffix) for name in p if name.startswith(prefix) and name.endswith(suffix)]


def linear(p: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, p[f"{name}.weight"].T, p.get(f"{name}.bias"))


def _conv(p: Weights, name: str, x: Tensor, stride: int = 1) -> Tensor:
    weight = p[f"{name}.weight"]
    return functional.conv2d(x, weight, p.get(f"{name}.bias"), stride, weight.shape[-1] // 2)


def _layer_norm(p: Weights, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"], 1e-5)


def _rms_norm(p: Weights, name: str, x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], p[f"{name}.weight"], 1e-5)


def _batch_norm(p: Weights, name: str, x: Tensor) -> Tensor:
    state = (p[f"{name}.{role}"] for role in ("running_mean", "running_var", "weight", "bias"))
    return functional.batch_norm(x, *state, training=True)


def _rotated(x: Tensor, theta: float) -> Tensor:
    length, dim = x.shape[-2:]
    angle = torch.outer(torch.arange(length), theta ** (-torch.arange(0, dim, 2).double() / dim)).repeat(1, 2)
    return x * angle.cos() + torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1) * angle.sin()


def attention(
    p: Weights,
    name: str,
    x: Tensor,
    dim: int,
    context: Tensor | None = None,
    theta: float | None = None,
    **options: Any,
) -> Tensor:
    context = x if context is None else context
    q, k, v = (
        linear(p, f"{name}.{role}_proj", source).unflatten(-1, (-1, dim)).transpose(1, 2)
        for role, source in zip("qkv", (x, context, context), strict=True)
    )
    q, k = (_rotated(q, theta), _rotated(k, theta)) if theta else (q, k)
    mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return linear(p, f"{name}.o_proj", mixed.transpose(1, 2).flatten(2))


def gpt(p: Weights, x: Tensor, head_size: int) -> Tensor:
    h = functional.embedding(x, p["transformer.wte.weight"]) + p["transformer.wpe.weight"][: x.shape[1]]
    for name in _layers(p, ".input_layernorm.weight"):
        normal = _layer_norm(p, f"{name}.input_layernorm", h)
        h = h + attention(p, f"{name}.self_attn", normal, head_size, is_causal=True)
        wide = linear(p, f"{name}.mlp.0", _layer_norm(p, f"{name}.post_attention_layernorm", h))
        h = h + linear(p, f"{name}.mlp.1", functional.gelu(wide, approximate="tanh"))
    return functional.linear(_layer_norm(p, "transformer.ln_f", h), p["transformer.wte.weight"])


def llama(p: Weights, x: Tensor, head_size: int, theta: float) -> Tensor:
    table = p["model.embed_tokens.weight"]
    h = table[x]
    for name in _layers(p, ".input_layernorm.weight"):
        normal = _rms_norm(p, f"{name}.input_layernorm", h)
        h = h + attention(p, f"{name}.self_attn", normal, head_size, theta=theta, is_causal=True)
        normal = _rms_norm(p, f"{name}.post_attention_layernorm", h)
        gate, up = (linear(p, f"{name}.mlp.{role}_proj", normal) for role in ("gate", "up"))
        h = h + linear(p, f"{name}.mlp.down_proj", functional.silu(gate) * up)
    h = _rms_norm(p, "model.norm", h)
    return linear(p, "model.lm_head", h) if "model.lm_head.weight" in p else h @ table.T


def resnet(p: Weights, x: Tensor) -> Tensor:
    def normed(weights: str, norm: str, x: Tensor, stride: int = 1) -> Tensor:
        return _batch_norm(p, norm, _conv(p, weights, x, stride))

    x = functional.max_pool2d(normed("resnet.conv1", "resnet.bn1", x, 2).relu_(), 3, 2, 1)
    for name in _layers(p, ".conv1.weight", "resnet.layer"):
        stride = 2 if name.endswith(".0") and name != "resnet.layer1.0" else 1
        y = x
        for n, step in enumerate((1, stride, 1) if f"{name}.conv3.weight" in p else (stride, 1), 1):
            y = normed(f"{name}.conv{n}", f"{name}.bn{n}", y.relu_() if n > 1 else y, step)
        if y.shape != x.shape:
            x = normed(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        x = y.add_(x).relu_()
    return linear(p, "resnet.fc", x.mean((2, 3)))


def unet(p: Weights, x: Tensor, steps: Tensor, groups: int) -> Tensor:
    def activated(name: str, x: Tensor) -> Tensor:
        return functional.silu(functional.group_norm(x, groups, p[f"{name}.weight"], p[f"{name}.bias"]))

    def block(name: str, x: Tensor) -> Tensor:
        y = _conv(p, f"{name}.conv1", activated(f"{name}.norm1", x))
        y = y + linear(p, f"{name}.time", time)[..., None, None]
        y = _conv(p, f"{name}.conv2", activated(f"{name}.norm2", y))
        return y + (x if x.shape == y.shape else _conv(p, f"{name}.shortcut", x))

    first = p["unet.time.0.weight"]
    half = len(first) // 2
    angles = steps[:, None] * 10000 ** (-torch.arange(half, dtype=first.dtype, device=first.device) / half)
    time = functional.silu(linear(p, "unet.time.0", torch.cat([angles.sin(), angles.cos()], 1)))
    time = functional.silu(linear(p, "unet.time.1", time))
    levels = [block("unet.down.0", _conv(p, "unet.first", x))]
    for name in _layers(p, ".conv1.weight", "unet.down")[1:]:
        levels.append(block(name, functional.avg_pool2d(levels[-1], 2)))
    x = levels.pop()
    for name in _layers(p, ".conv1.weight", "unet.up"):
        x = block(name, torch.cat([functional.interpolate(x, scale_factor=2), levels.pop()], 1))
    return _conv(p, "unet.last", activated("unet.norm", x))


def convnet(p: Weights, x: Tensor) -> Tensor:
    """That of examples/convnet.py."""
    x = x.view(-1, 1, 28, 28)
    for n in range(2):
        x = _batch_norm(p, f"norm{n}", functional.max_pool2d(_conv(p, f"conv{n}", x), 2)).relu_()
    return linear(p, "head.1", linear(p, "head.0", x.flatten(1)).relu_())
