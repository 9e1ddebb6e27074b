"""A module as a C library."""
