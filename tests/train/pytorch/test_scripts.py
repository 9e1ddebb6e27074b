"""Whole scripts for 20 steps: without `gk.compile`, and with it until a stop."""

import pytest

pytest.importorskip("torch")

from support.own_loop_scripts import SCRIPTS, check_script


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_same_and_goes_on_without_us(name, any_device):
    check_script(name, any_device, [(True, False, 17)])


@pytest.mark.parametrize("name", SCRIPTS)
def test_so_does_one_whose_tensors_are_on_a_card(name, card):
    with card:
        check_script(name, "cuda", [(True, False, 17), (False, True, 3)])
