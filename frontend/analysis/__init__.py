"""What can be told of a Graph without compiling it."""
