"""PyTorch modules as Graphs."""
