"""This is SYCL, through Intel's DPC++. See docs/sycl.md."""
