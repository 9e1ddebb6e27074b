"""Tuning, profiling, checking and inspecting a step."""
