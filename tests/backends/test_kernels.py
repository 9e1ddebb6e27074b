"""Every template on every device, against the float64 reference."""

import functools

import pytest

from support.kernel_cases import GROUPS, cases
from support.kernels import compare, execute, load

EVERY_CASE = [
    pytest.param(group, case, id=f"{group}-{case.name}".replace(" ", ""))
    for group in GROUPS
    for case in cases(group)
]


@functools.cache
def compiled(device, group):
    """A failure is kept too, or each of the group's cases would compile it again."""
    try:
        return load(device, cases(group))
    except Exception as error:
        return error


@pytest.mark.parametrize(("group", "case"), EVERY_CASE)
def test_kernel(device, group, case):
    loaded = compiled(device, group)
    if isinstance(loaded, Exception):
        raise loaded
    compare(case, execute(device, case, *loaded[case]))
