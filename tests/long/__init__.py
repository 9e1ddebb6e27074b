"""Checks that take too long for CI. Each is a script."""
