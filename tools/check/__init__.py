"""A compiled step beside the reference."""
