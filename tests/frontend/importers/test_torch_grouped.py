"""`torch._grouped_mm` in each of its forms, beside products of slices."""

import itertools

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

ENDS = [3, 3, 10]
GROUPS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
# The operands' shapes, in which one of eleven rows is in no group, and the meaning.
FORMS = {
    "rows": (
        (11, 5),
        (3, 5, 7),
        lambda a, b: torch.cat([*(a[s] @ w for s, w in zip(GROUPS, b, strict=True)), torch.zeros(1, 7)]),
    ),
    "terms": ((5, 11), (11, 7), lambda a, b: torch.stack([a[:, s] @ b[s] for s in GROUPS])),
    "columns": (
        (3, 7, 5),
        (5, 11),
        lambda a, b: torch.cat(
            [*(w @ b[:, s] for s, w in zip(GROUPS, a, strict=True)), torch.zeros(7, 1)], 1
        ),
    ),
}


class Products(torch.nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.randn(shape)) for shape in (left, right))

    def forward(self, ends):
        y = torch._grouped_mm(self.a, self.b, offs=ends)
        return y.sin().sum(), y


@pytest.mark.parametrize("form", FORMS)
def test_values_gradients_and_bad_offsets(any_device, form):
    torch.manual_seed(0)
    left, right, meaning = FORMS[form]
    module, ends = Products(left, right), torch.tensor(ENDS, dtype=torch.int32)
    session = gk.build_session(gk.from_torch(module, ends, named_sizes={}), device=any_device)
    session.backward({"ends": ENDS})
    (y := meaning(module.a, module.b)).sin().sum().backward()
    np.testing.assert_allclose(session.read_output(1), y.detach(), atol=1e-5)
    for name, x in module.named_parameters():
        np.testing.assert_allclose(session.read_param_grad(name), x.grad, atol=1e-4)
    for bad in ([3, 2, 10], [-1, 3, 10], [3, 3, 12]):
        with pytest.raises(gk.InputError, match="offsets of a grouped product"):
            session.backward({"ends": bad})
            session.wait()


def test_the_report_names_the_product_that_needs_exact_sizes(any_device):
    class Rows(torch.nn.Module):
        def forward(self, x, weights, ends):
            return torch._grouped_mm(x, weights, offs=ends)

    given = {"x": torch.ones(11, 4), "weights": torch.ones(3, 4, 4), "ends": torch.tensor(ENDS).int()}
    g = gk.from_torch(Rows(), given, named_sizes={"x": {0: "rows"}})
    g.set_outputs([g.mean(g.outputs[0] * g.parameter("gain", [], 1.0))])
    session, report = gk.build_session_with_report(g, device=any_device, bounds={"rows": 16})
    session.step(given)
    assert report.exact_sizes[0].startswith("grouped_matmul mixes")
