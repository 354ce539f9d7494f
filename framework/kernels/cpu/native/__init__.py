"""The kernels' source: Python that Numba compiles. It cannot be called from the interpreter.

`language` defines `@native` and `@primitive`, `simd` and `memory` the vocabulary, and `build` the
constants of the kernel that is being compiled.
"""
