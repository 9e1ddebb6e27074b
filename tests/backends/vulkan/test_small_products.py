"""What the SPIR-V route does for the float32 template."""

import re

import pytest

from gradkiln.backends import launch_source
from gradkiln.backends.gpu.tiles import TiledContraction
from gradkiln.backends.vulkan.shader import decode_shader

from support.kernel_cases import tiled
from support.kernel_cases.matrices import CARDS
from support.kernels import case, check_forced, compile_forced


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("NN", TiledContraction((4, 8), (4, 4), 1, False)),
        ("NT", TiledContraction((8, 8), (4, 4), 1, True)),
        ("TN", TiledContraction((16, 4), (8, 4), 1, False)),
        ("TT", TiledContraction((4, 16), (4, 8), 1, False)),
    ],
)
def test_groups_in_one_subgroup_add_up_by_shuffles(spirv, form, settings):
    if spirv.spec.subgroup_size < 8:
        pytest.skip(f"{spirv.spec.name} has no subgroups to count on")
    pair = tiled.product(form, "float32", 19, 531, 13), settings
    assert decode_shader(compile_forced([pair], spirv.spec)[0][0]).subgroup_size
    check_forced("vulkan", [pair])


def test_an_input_that_an_output_may_overwrite_is_not_declared_constant():
    update = case("update", lambda b, x, y, w: w - x @ y, (8, 8), (8, 8), (8, 8))
    buffers = re.findall(r"(readonly )?buffer Buffer", launch_source(update.launch, CARDS[0]))
    assert list(map(bool, buffers)) == [True, True, False, False]
