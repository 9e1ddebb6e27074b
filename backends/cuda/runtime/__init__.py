"""Running plans on a CUDA card. No compiler is imported here."""
