"""Imports a `func.func` of `linalg` ops on tensors as a graph, through the functions that `@rw.fuse` calls."""
