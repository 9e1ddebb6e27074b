"""From fused kernels to an ExecutionPlan."""
