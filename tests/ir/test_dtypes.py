"""Each float's record agrees with its own rounding."""

import subprocess
import sys

import numpy as np
import pytest

from gradkiln.ir.dtypes import DTYPES, from_memory, is_float, rounded, to_memory
from gradkiln.ir.types import TensorType


@pytest.mark.parametrize("dtype", [name for name in DTYPES if is_float(name)])
def test_ties_go_to_even_and_memory_is_in_whole_words(dtype):
    step = DTYPES[dtype].epsilon
    x = [1 + step / 2, 1 + step, 1 + 3 * step / 2, -np.inf, np.nan]
    wanted = np.float32([1, 1 + step, 1 + 2 * step, -np.inf, np.nan])
    np.testing.assert_array_equal(rounded(x, dtype), wanted)
    memory = to_memory(x, dtype)
    assert memory.nbytes == TensorType((5,), dtype).nbytes
    np.testing.assert_array_equal(from_memory(memory.view("uint8"), 5, dtype), wanted)


def test_bfloat16_is_read_where_only_numpy_is_installed():
    program = (
        "import sys, numpy; sys.modules['ml_dtypes'] = None; from gradkiln.ir.dtypes import from_memory;"
        "assert from_memory(numpy.uint16([0xBFC0]), 1, 'bfloat16') == -1.5"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
