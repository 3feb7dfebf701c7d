"""This package runs CUDA incrementally: `instrument repl`, `Interpreter` and `%%cuda`."""
