"""The commands `rockwise` and `rock-opt`."""
