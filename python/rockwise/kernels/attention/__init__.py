"""Attention and its gradients, in one source for all targets."""
