"""What the two back ends for graphics drivers share: vulkan/, with SPIR-V, and wgpu/, with WGSL."""
