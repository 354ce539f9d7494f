"""The language of the CPU kernels: Python that Numba compiles, and the interpreter cannot call.

`language` defines `@native` and `@primitive`, `vectors` and `memory` the vocabulary, and `build`
the constants of the kernel that is being compiled.
"""
