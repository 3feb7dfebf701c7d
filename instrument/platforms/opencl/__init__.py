"""This is OpenCL C on devices that take SPIR-V. See docs/opencl.md."""
