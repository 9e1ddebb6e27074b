"""Whole scripts for 20 steps: without `gk.compile`, and with it until a stop."""

import pytest

pytest.importorskip("torch")

from support.own_loop_scripts import SCRIPTS, check_script


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_the_same_and_goes_on_without_us(name, any_device):
    check_script(name, any_device, [(True, False, 17)])
