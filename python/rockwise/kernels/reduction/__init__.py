"""Reductions, and the work that uses their results on the same row."""
