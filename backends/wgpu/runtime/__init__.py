"""Running plans through wgpu. No compiler is imported here."""
