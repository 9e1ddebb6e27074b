"""What the shared GPU templates need in GLSL, and the templates for cooperative matrices."""
