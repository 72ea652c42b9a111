"""Finds the fastest config for a problem by timing it, and keeps the result for later calls."""
