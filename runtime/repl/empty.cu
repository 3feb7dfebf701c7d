// This is built with the tools that are switched on, to load their host code and kernels.
__global__ void __instrument_repl_empty() {}
