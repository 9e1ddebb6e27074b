"""A plain PyTorch script, but for one line: a small transformer learns to reverse sequences of digits."""

import argparse

import torch
from torch import nn

LENGTH, DIGITS, WIDTH = 6, 10, 32


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.05, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.digits(digits) + self.places))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Reverser().to(options.device)
    model = torch.compile(model, backend="gradkiln")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for step in range(options.steps):
        digits = torch.randint(DIGITS, (64, LENGTH), device=options.device)
        loss = nn.functional.cross_entropy(model(digits).mT, digits.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    digits = torch.randint(DIGITS, (1000, LENGTH), device=options.device)
    with torch.no_grad():
        print(f"accuracy {(model.eval()(digits).argmax(-1) == digits.flip(1)).float().mean():.3f}")


if __name__ == "__main__":
    main()
