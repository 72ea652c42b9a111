"""How a compiled kernel is called, as plain data: signatures, launch descriptions and formulas."""
