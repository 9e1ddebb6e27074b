"""A plain PyTorch ResNet, whose parameters are named as in the usual ImageNet checkpoints."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, n_in: int, n_out: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False), nn.BatchNorm2d(n_out)
        self.conv2, self.bn2 = nn.Conv2d(n_out, n_out, 3, 1, 1, bias=False), nn.BatchNorm2d(n_out)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(n_in, n_out, 1, stride, bias=False), nn.BatchNorm2d(n_out)
            )

    def forward(self, x: Any) -> Any:
        h = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        h += self.downsample(x)
        return h.relu_()


class ResNet(nn.Module):
    """ResNet-18 by default."""

    def __init__(
        self, widths: Sequence[int] = (64, 128, 256, 512), blocks: int = 2, classes: int = 1000
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0])
        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        for name, n_in, n_out in zip(self.stages, (widths[0], *widths), widths, strict=False):
            first = Block(n_in, n_out, 1 if n_in == n_out else 2)
            self.add_module(name, nn.Sequential(first, *(Block(n_out, n_out, 1) for _ in range(blocks - 1))))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: Any) -> Any:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))
