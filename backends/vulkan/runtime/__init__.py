"""Running SPIR-V. Nothing here needs a compiler."""
