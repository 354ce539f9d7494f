"""Plain array code for NumPy and CuPy. In float64 it is the tests' reference."""
