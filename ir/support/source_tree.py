"""Where gradkiln's own source lies."""

import sys
from pathlib import Path

# The package's folder as Python found it, which is how frames name their files.
ROOT = Path(sys.modules[__name__.partition(".")[0]].__path__[0])
# Not the root itself: in a clone, examples, tests and benchmarks lie under it too.
PACKAGES = ("ir", "frontend", "passes", "backends", "train", "deploy", "tools", "cli")
