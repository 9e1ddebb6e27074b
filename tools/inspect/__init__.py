"""What the compiler makes of a step, for people."""
