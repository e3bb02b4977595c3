"""NumPy or CuPy, and rows in blocks."""
