"""The passes that make a forward program a training step."""
