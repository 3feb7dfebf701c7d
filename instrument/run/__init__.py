"""This package runs an instrumented program, and makes its report."""
