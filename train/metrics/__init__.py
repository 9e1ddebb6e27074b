"""Metrics, and running them beside the steps."""
