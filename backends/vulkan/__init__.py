"""Vulkan without wgpu: GLSL, glslang and a runtime on the loader. It reaches tensor cores."""
