"""Convolutions, as GEMMs whose operands are views of the images."""
