"""Writes a kernel as C: its binaries, and its launch descriptions as code. docs/c.md describes the result."""
