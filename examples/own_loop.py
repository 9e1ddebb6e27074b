"""A plain PyTorch script, but for two lines: it trains a convolutional network to tell rings from discs."""

import argparse

import torch
from torch import nn

import gradkiln as gk

SIDE = 16


def shapes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels, radii = torch.randint(2, (count,)), 3 + 2 * torch.rand(count, 1, 1)
    rows, columns = (torch.arange(SIDE) - (5 + 6 * torch.rand(count, 1)) for _ in range(2))
    distances = torch.hypot(rows[:, :, None], columns[:, None, :])
    inside = (distances < radii) & (distances >= (radii - 1.5) * labels[:, None, None])
    return inside[:, None] + 0.2 * torch.randn(count, 1, SIDE, SIDE), labels


def loss_of(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(images), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="auto, cuda, vulkan or cpu (default: GRADKILN_DEVICE, or auto)")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=options.steps)
    step = gk.compile(model, optimizer, loss_of, clip=1.0, device=options.device)
    for n in range(options.steps):
        # In place of zero_grad, loss_of, backward, clip_grad_norm_ and optimizer.step.
        loss = step(*shapes(64))
        scheduler.step()
        if n % 50 == 0:
            print(f"step {n}: loss {loss.item():.4f}")

    images, labels = shapes(1000)
    with torch.no_grad():
        print(f"accuracy {(model.eval()(images).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
