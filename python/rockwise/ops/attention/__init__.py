"""Attention and its gradients: the tensor functions, the ops that they make, and the subgraphs that those hold."""

from rockwise.ops.attention import functions  # noqa: F401  (It enters them in the table that tensors use.)
