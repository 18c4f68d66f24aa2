"""NumPy, for functions that are traced."""
