"""Loaders, and how their batches reach a device."""
