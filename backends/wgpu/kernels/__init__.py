"""What the shared GPU templates need in WGSL."""
