"""The CPU device runs NVPTX IR as native code. See docs/cpu-device.md."""
