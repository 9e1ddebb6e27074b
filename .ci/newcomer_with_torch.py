"""What an installed gradkiln must do beside PyTorch: train in each of three ways, as eager PyTorch does."""

import copy
import sys

import torch

torch.manual_seed(0)
START = torch.nn.Sequential(torch.nn.Linear(7, 13), torch.nn.Tanh(), torch.nn.Linear(13, 1))
POINTS, RATE, STEPS = torch.randn(33, 7), 0.1, 10


class Loss(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = copy.deepcopy(START)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.network(x) - x[:, :1]).square().mean()


def last_loss(model: torch.nn.Module) -> float:
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(POINTS)).backward()
        optimizer.step()
    return loss.item()


def main() -> None:
    assert "gradkiln" not in sys.modules
    found = {"torch.compile": last_loss(torch.compile(Loss(), backend="gradkiln", fullgraph=True))}

    import gradkiln as gk

    model = Loss()
    step = gk.compile(model, torch.optim.SGD(model.parameters(), RATE), device="cpu")
    found["gk.compile"] = [step(POINTS).item() for _ in range(STEPS)][-1]

    session = gk.build_session(gk.from_torch(Loss(), POINTS), optimizer=gk.Optimizer.sgd(RATE), device="cpu")
    for _ in range(STEPS):
        session.step({"x": POINTS})
    found["gk.from_torch"] = session.read_loss()

    torch.testing.assert_close(found, dict.fromkeys(found, last_loss(Loss())), rtol=1e-4, atol=0)
    print(f"PyTorch {torch.__version__}: trained through {', '.join(found)}")


if __name__ == "__main__":
    main()
