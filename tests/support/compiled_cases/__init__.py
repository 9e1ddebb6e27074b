"""Scripts that must do the same with and without the back end of `torch.compile`.

Each takes a function that compiles, or else gives back what it is given, and returns all that it has seen.
"""

from . import autograd, memory, models
from .checking import CASES, check, compiled, leaf

__all__ = ["CASES", "QUICK", "autograd", "check", "compiled", "leaf", "memory", "models"]

# Those that CI runs.
QUICK = (
    "changing_sizes",
    "batch_norm",
    "several_passes_and_absent_gradients",
    "graph_breaks_and_changed_inputs",
    "state_that_the_gradient_reads",
    "layouts_and_dtypes",
    "outputs_share_memory",
    "autocast",
    "buffers_change_before_the_backward_pass",
    "saved_tensors_come_back_in_another_layout",
    "products_that_share_an_operand",
)
