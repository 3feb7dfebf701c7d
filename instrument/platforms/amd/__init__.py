"""This is HIP and OpenCL C on AMD's GPUs. See docs/amd.md."""
