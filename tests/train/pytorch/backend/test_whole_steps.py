"""`torch.compile` around the clipping and the optimizer, whose operators take lists of tensors."""

import pytest

torch = pytest.importorskip("torch")

from support.compiled_cases import compiled
from support.own_loops import assert_alike, snapshot


def test_clipping_and_a_foreach_optimizer_give_eager_pytorchs_weights(need):
    def trained(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, amsgrad=True, foreach=True)

        @wrap
        def update():
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            optimizer.step()
            return norm

        norms = []
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 5)).square().mean().backward()
            norms.append(update())
        return norms, snapshot(model), [state["exp_avg"] for state in optimizer.state.values()]

    need("cpu")
    torch.compiler.reset()
    assert_alike(trained(compiled), trained(lambda function: function))
