"""Checks that take too long for CI. Each is a script."""

import os

os.environ["GRADKILN_CACHE"] = "off"
