"""Math functions and narrow floats, built from what both vendors' hardware has. docs/math.md states their errors.

Each function takes and gives `Number`s, scalars or vectors alike. A float is an f32 or an f64.
"""
