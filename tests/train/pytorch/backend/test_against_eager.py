"""The back end of `torch.compile` beside eager PyTorch. The long checks run the rest of the cases."""

import pytest

pytest.importorskip("torch")

from support.compiled_cases import CASES, QUICK, check


@pytest.mark.parametrize("name", QUICK)
def test_a_script_sees_no_difference(name, place):
    check(*CASES[name])
