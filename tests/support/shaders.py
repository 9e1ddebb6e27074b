"""For the tests of both routes to Vulkan."""

import os
import subprocess
import sys


def run_python(source, **environment):
    return subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
