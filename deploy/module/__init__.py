"""Ahead-of-time inference modules: writing them, and running them without the compiler."""
