"""The passes that spread a step over ranks."""
