"""Expressions of `x` [batch, 4, 5, 7], `ids` [batch, 5] from 0 to 3, and a module's `table` [4, 6]."""

import torch
import torch.nn.functional as F


def _written(x, ids):
    y = x.clone()
    y[:, 1] = 2.5
    y[..., 1:6:2] = x[..., :3] * 2
    y[:, :, torch.tensor([0, 3])] += 1
    y[y > 1.5] = 0.25
    return y


def _frozen(x):
    with torch.no_grad():
        scale = x.abs() + 1
    return x * scale


def _padded_keys(ids):
    return (ids > 0)[:, None, None, :]


attention = F.scaled_dot_product_attention

# Each of these has an argument or a gradient that is easily missed.
CORRECTED = {
    "alpha": lambda x, ids, m: (
        torch.sub(torch.add(x, x * x, alpha=3), x, alpha=0.5) + torch.rsub(x, 2, alpha=3)
    ),
    "promotion": lambda x, ids, m: (
        ids * 0.5 + ids / 2 + (ids > 1.5) + ids.exp() + torch.where(ids > 1, ids, 0.5)
    ),
    "rounded division": lambda x, ids, m: (
        (ids - 2) // 3 + (ids - 2).div(-2, rounding_mode="trunc") + (ids - 2) % 3
    ),
    "detach": lambda x, ids, m: x * x.detach() + _frozen(x) + (x * 2).detach().add_(1),
    "padding row": lambda x, ids, m: F.embedding(ids, m.table, padding_idx=1),
    "elu": lambda x, ids, m: F.elu(x * 300) + F.selu(x) + F.celu(x, 0.5),
    "nearest": lambda x, ids, m: F.interpolate(x, size=(8, 5)),
    "scaled attention": lambda x, ids, m: attention(x, x * 2, x + 1, scale=0.3, is_causal=True),
    "masked attention": lambda x, ids, m: attention(
        x, x[:, :2], x[:, 2:], _padded_keys(ids), enable_gqa=True
    ),
    "biased attention": lambda x, ids, m: attention(x[:, 0], x[:, 1], x[:, 2], x[:, 3, :, :5]),
    "batch statistics": lambda x, ids, m: F.batch_norm(x, None, None, training=True, eps=0.1),
    "two indices": lambda x, ids, m: x[:, ids[0], :, ids[0] + 2],
    "clamp": lambda x, ids, m: x.clamp_max(0.3) + x.clamp(x.flip(1), None) + F.hardtanh(x, -0.2, 0.4),
    "norm": lambda x, ids, m: F.normalize(x, dim=1) + x.norm(1, -1, True),
    "variance": lambda x, ids, m: x.var((0, 2), keepdim=True) + x.std(1, keepdim=True, correction=0),
    "bounds": lambda x, ids, m: F.relu6(x - x.detach()) + F.hardtanh(x - x.detach() + 1),
    "no deviation": lambda x, ids, m: (x - x.detach()).std(1) + sum(torch.std_mean(x * (x > 9), 1)),
    "writes": lambda x, ids, m: _written(x, ids),
    "ceil pool": lambda x, ids, m: F.avg_pool2d(x, 2, ceil_mode=True) + F.max_pool2d(x, 2, ceil_mode=True),
}

OTHERS = {
    "unary": lambda x, ids, m: sum(
        f(x)
        for f in (
            torch.sin,
            torch.cos,
            torch.erf,
            torch.tanh,
            torch.sigmoid,
            torch.sinh,
            torch.cosh,
            torch.neg,
        )
    ),
    "logs": lambda x, ids, m: sum(
        f(x.abs() + 1)
        for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)
    ),
    "tan": lambda x, ids, m: (x * 0.1).tan() + x.expm1(),
    "whole": lambda x, ids, m: sum(f(x * 3) for f in (torch.floor, torch.ceil, torch.trunc, torch.sign)),
    "ties": lambda x, ids, m: (ids * 1.5 - 2).round(),
    "activations": lambda x, ids, m: sum(
        f(x) for f in (F.gelu, F.silu, F.mish, F.relu6, F.hardswish, F.hardsigmoid, F.logsigmoid, F.softsign)
    ),
    "options": lambda x, ids, m: F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.3) + F.softplus(x, 2, 1),
    "prelu": lambda x, ids, m: F.prelu(x, m.table[:, 0]) + F.prelu(x, m.table[0, :1]),
    "glu": lambda x, ids, m: F.glu(x, 1),
    "powers": lambda x, ids, m: x**2 + 2**x + x.abs() ** 1.5 + (ids**3).sum(),
    "logic": lambda x, ids, m: ((x > 0) & (x <= 1) | ~(x != 0) ^ (x >= -1)).logical_or(x.isnan() | x.isinf()),
    "any": lambda x, ids, m: (x > 1).any(1) + (x > -1).all(1),
    "extremes": lambda x, ids, m: (
        torch.maximum(x, x.flip(2)).amax((1, 2)) + x.amin((1, 2)) + x.max() - x.min()
    ),
    "positions": lambda x, ids, m: x.max(2)[0] * x.min(2)[1] + x.argmax(2) - x.argmin(2),
    "sums": lambda x, ids, m: x.cumsum(0).cumsum(-1).sum(1) + x.prod(1) + x.mean() + x.logsumexp(1),
    "softmax": lambda x, ids, m: x.softmax(1) + x.log_softmax(-2),
    "products": lambda x, ids, m: torch.baddbmm(x[:, 0, :, :5], x[:, 1], x[:, 2].mT, beta=2, alpha=0.5),
    "addmm": lambda x, ids, m: torch.addmm(m.table[0], x[:, :, 0, 0], m.table, beta=0.5, alpha=2),
    "linear": lambda x, ids, m: F.linear(x[..., :6], m.table, m.table[:, 0]),
    "einsum": lambda x, ids, m: torch.einsum("bhqd,b...kd,hz->bq...kz", x, x, m.table),
    "shapes": lambda x, ids, m: torch.stack(x.permute(0, 2, 1, 3).flatten(2).chunk(2, -1), 1).repeat(
        1, 2, 1, 1
    ),
    "slices": lambda x, ids, m: torch.cat(
        [x[:, -3:, ::2, -1], x[:, :0, :3, 0], x.narrow(1, 1, 2)[:, :, 1:4, 2]], 1
    ),
    "unbind": lambda x, ids, m: x.unbind(1)[2].unsqueeze(1).expand(-1, 3, -1, -1).roll(2, -1),
    "triangles": lambda x, ids, m: x.tril(1) + x.triu(-1).masked_fill(x > 1, -3),
    "gathers": lambda x, ids, m: (
        x[:, :, :, 0].gather(1, ids[:, None]) + x.index_select(1, ids[0])[:, :1, :, 0]
    ),
    "scatters": lambda x, ids, m: (
        x[..., 0].scatter(1, ids[:, None], 2.0).scatter_add(1, ids[:, None], x[:, :1, :, 1])
    ),
    "one hot": lambda x, ids, m: F.one_hot(ids, 4),
    "ranges": lambda x, ids, m: (
        torch.arange(x.shape[0])[:, None] + torch.arange(1, 0, -0.25) + torch.eye(4)[1]
    ),
    "sizes": lambda x, ids, m: x.new_ones(x.shape[0] * 2, 3) * x.shape[0] + torch.tensor([1.0, 2, 3]),
    "pads": lambda x, ids, m: sum(
        F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")
    ),
    "crops": lambda x, ids, m: F.pad(x, (2, -1), value=1.5),
    "conv": lambda x, ids, m: F.conv2d(x, m.table.view(2, 2, 3, 2), None, (2, 1), (1, 2), (1, 2), 2),
    "same conv": lambda x, ids, m: F.conv1d(
        x[:, :, 0], m.table.view(2, 4, 3), m.table[0, :2], padding="same"
    ),
    "transposed": lambda x, ids, m: F.conv_transpose2d(x, m.table.view(4, 1, 3, 2), None, 2, 1, (1, 0), 2),
    "transposed 1d": lambda x, ids, m: F.conv_transpose1d(x[:, :, 0], m.table.view(4, 2, 3), None, 3, 1, 2),
    "pools": lambda x, ids, m: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) + F.max_pool2d(x, 3, 2, 1),
    "odd pools": lambda x, ids, m: F.max_pool1d(x[:, 0], 2, 1, 1, 2) + F.avg_pool1d(x[:, 0], 3, 1, 1),
    "3d pools": lambda x, ids, m: F.max_pool3d(x[:, None], 2) + F.avg_pool3d(x[:, None], 2),
    "adaptive": lambda x, ids, m: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_avg_pool2d(x, 1),
    "norms": lambda x, ids, m: (
        F.layer_norm(x, (5, 7), eps=0.1) + F.rms_norm(x, (7,), eps=0.2) + F.group_norm(x, 2)
    ),
    "instance norm": lambda x, ids, m: F.instance_norm(x, weight=m.table[:, 0], bias=m.table[:, 1], eps=0.1),
    "resizes": lambda x, ids, m: sum(
        F.interpolate(x, scale_factor=1.7, mode=mode, align_corners=corners)
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    ),
    "small constants": lambda x, ids, m: torch.cat([torch.tensor([]), x], -1) * torch.tensor([2.0]),
    # PyTorch's own gradient of the bicubic one does not match its values.
    "same size": lambda x, ids, m: (
        F.interpolate(x, None, 1.1, "bilinear") + F.interpolate(x.detach(), None, 1.1, "bicubic")
    ),
    "doubled": lambda x, ids, m: F.interpolate(x, scale_factor=2) + F.pixel_shuffle(x, 2),
    "losses": lambda x, ids, m: F.cross_entropy(x[..., 0], ids, ignore_index=2) + F.mse_loss(x, x.flip(1)),
}
