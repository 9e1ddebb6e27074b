import pytest

from gradkiln.backends.vulkan.glsl import translate
from gradkiln.ir.support.errors import CompileError

HEAD = 'extern "C" __global__ void __launch_bounds__(256) kernel(float4* operand0, ushort* operand1) {\n'


def test_casts_literals_and_shared_memory():
    made = translate(
        f"{HEAD}  __shared__ alignas(64) uint4 shared2_ptr[8];\n"
        "  uint x3 = (((uint)1 << ((uint)((int)threadIdx.x))) + ((uint)(-0x1.8p+0f/*-1.5e+00*/ * x4)));\n}\n"
    )
    assert made.buffers == [("vec4", "operand0"), ("uint16_t", "operand1")]
    assert made.shared == ["uvec4 shared2_ptr[8];"]
    assert made.body == "  uint x3 = ((1u << uint(thread)) + uint((-uintBitsToFloat(1069547520u) * x4)));\n}"


@pytest.mark.parametrize(
    "statement",
    ["int64_t x1 = 0;", "float x1 = sinf(x0);", "x1 = (float)x0;", "x1 = (*(float *)(&(x0)));", "x1 = 1.5f;"],
)
def test_what_is_not_known_is_an_error(statement):
    with pytest.raises(CompileError, match="cannot say in GLSL"):
        translate(f"{HEAD}  {statement}\n}}\n")
