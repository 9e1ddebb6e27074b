"""The checks of stress.py. Each takes a device and an empty folder, and gives a Result."""
