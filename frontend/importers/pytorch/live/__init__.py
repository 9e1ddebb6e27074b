"""Tracing the loss of `gk.compile`, on a model whose tensors stay PyTorch's."""
