"""Checks and times kernels: the work behind `rockwise run` and `rockwise bench`."""
