"""Vulkan and Metal: WGSL through wgpu."""
