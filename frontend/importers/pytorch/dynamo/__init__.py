"""Reading the graphs that `torch.compile` captures, each at one set of sizes."""
