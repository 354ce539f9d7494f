"""The normal distribution's tail, for GELU where there is no `erf`: in NumPy and in SIMD code.

For `x >= 0`, `P(X > x) = exp(-x^2 / 2) * polynomial(u)`, with `u = (x - CENTRE) / (x + CENTRE)`.
"""

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

CENTRE = 4.0
FARTHEST = 37.0  # the tail beyond it is below 1e-299
DENSITY_AT_ZERO = (2 * math.pi) ** -0.5
_DEGREES = {4: 9, 8: 22}  # by item size: the fit is then as good as the rounding


@functools.cache
def tail_coefficients(itemsize: int) -> tuple[float, ...]:
    """The polynomial's coefficients, highest power first."""

    def scaled_tail(u: float) -> float:
        x = CENTRE * (1 + u) / (1 - u)
        return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2)

    domain = (-1, (FARTHEST - CENTRE) / (FARTHEST + CENTRE))
    fit = Chebyshev.interpolate(np.vectorize(scaled_tail), _DEGREES[itemsize], domain)
    return tuple(fit.convert(kind=Polynomial).coef[::-1].tolist())
