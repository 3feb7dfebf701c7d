"""CUDA on NVIDIA's GPUs. The CPU device shares all of this but the lowering."""
