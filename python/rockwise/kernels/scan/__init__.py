"""Scans, with the pointwise work before and after them."""
