"""Compiling a model into a module."""
