"""Convolution: the functions that users call, and the three products that they and their gradients are made of."""

from rockwise.ops.convolution import functions  # noqa: F401  (It enters its functions in the table that tensors use.)
