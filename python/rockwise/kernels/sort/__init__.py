"""Sorts and top-k, with the pointwise work before and after them."""
