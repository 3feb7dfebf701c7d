"""This is CUDA on NVIDIA's GPUs. The CPU device shares all of it but the lowering."""
