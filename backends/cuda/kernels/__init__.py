"""The templates that only CUDA has."""
