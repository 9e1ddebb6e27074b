"""Training a PyTorch model where it lies: `gk.compile`, and the back end of `torch.compile`."""
