"""The suite's tests of damaged files, with many more copies of each."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutations", type=int, default=3000)
    mutations, tests = parser.parse_args().mutations, Path(__file__).parents[1]
    files = [path for path in sorted(tests.rglob("test_*.py")) if "support.mutations" in path.read_text()]
    environment = os.environ | {"GRADKILN_TEST_MUTATIONS": str(mutations)}
    sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=environment).returncode)


if __name__ == "__main__":
    main()
