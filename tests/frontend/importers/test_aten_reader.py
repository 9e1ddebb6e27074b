"""The reader from ATen operators, apart from `torch.export`."""

import pytest
import torch

from support.aten import assert_reads_alike


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


FUNCTIONS = {
    "product": lambda x, y: (x @ y.T).relu().sum(0),
    "constant": lambda x, y: x * torch.tensor([1.0, 2, 3, 4, 5]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_two_matrices(name):
    assert_reads_alike(FUNCTIONS[name], drawn(3, 5), drawn(3, 5, seed=1))
