import os
import shutil
import sys

import pytest


@pytest.fixture
def cc():
    if sys.platform != "linux" or not shutil.which("cc"):
        (pytest.fail if "cc" in os.environ.get("GRADKILN_TEST_REQUIRE", "") else pytest.skip)("no C compiler")
    return ["cc", "-Wall", "-Wextra", "-Werror", "-pedantic", "-std=c11"]


@pytest.fixture(params=["cpu", "cuda"])
def target(request, need):
    return need(request.param)
