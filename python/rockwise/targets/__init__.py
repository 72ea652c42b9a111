"""GPU architectures and their matrix instructions, as data."""
