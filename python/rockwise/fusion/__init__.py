"""From a graph to a `Program`: rewrites, the partitioner, and the arrays that its kernels need."""
