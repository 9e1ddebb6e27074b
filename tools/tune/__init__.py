"""Tuning: measuring kernel settings on a device, and the records that builds read."""
