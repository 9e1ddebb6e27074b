"""PyTorch modules as Graphs."""

from .. import require_torch

# For the back end, which PyTorch imports by itself.
require_torch()
