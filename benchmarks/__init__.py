"""The scripts behind the figures. Their builds are cold, and leave the user's cache alone."""

import os

os.environ["GRADKILN_CACHE"] = "off"
