"""The library's kernels, written in `rockwise.lang`, and the choice of their configs."""
