"""Runs compiled kernels. Nothing here imports MLIR or LLVM."""
