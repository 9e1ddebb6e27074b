"""Whether a graph treats the rows of a batch independently."""
