"""The reader from a graph of ATen operators to a Graph, however that graph was traced."""
