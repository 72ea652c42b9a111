"""The parts of `rockwise check`."""
