"""This package compiles and launches kernels while Python runs. See docs/python.md."""
