"""Rockwise: a GPU kernel compiler for AMD and NVIDIA matrix cores."""
