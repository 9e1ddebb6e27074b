"""The passes that put a step in a narrower type."""
