"""The rock dialect in Python: op views and builders, analyses of values, and verifiers."""
