"""Whole architectures from other libraries, imported and compared with PyTorch."""
