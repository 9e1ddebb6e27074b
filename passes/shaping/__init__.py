"""The passes that give tensors and sums the shapes that a device runs best."""
