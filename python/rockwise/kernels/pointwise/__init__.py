"""Pointwise kernels, with or without a transpose."""
