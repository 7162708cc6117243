"""The shortest polynomials that give sine, cosine and arctangent to a dtype's precision."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

# For each: the end of its reduced range, and its Taylor series in the argument's square.
_SERIES = {
    "SIN": (math.pi / 2, [(-1) ** k / math.factorial(2 * k + 1) for k in range(16)]),
    "COS": (math.pi / 2, [(-1) ** k / math.factorial(2 * k) for k in range(16)]),
    "ATAN": (math.tan(math.pi / 8), [(-1) ** k / (2 * k + 1) for k in range(24)]),
}


@cache
def series_macros(eps: float) -> tuple[str, ...]:
    """``EE_*_SERIES(square)`` in Horner form."""
    macros = []
    for name, (end, (one, *higher)) in _SERIES.items():
        # The leading 1 stays exact, so that small angles keep their relative precision.
        kept = [one, *_economised(higher, end**2, eps / 2 / end**2)]
        horner = " + (x) * (".join(f"EE_REAL({c!r})" for c in kept) + ")" * (len(kept) - 1)
        macros.append(f"#define EE_{name}_SERIES(x) ({horner})")
    return tuple(macros)


def _economised(coefficients: list[float], end: float, allowed_error: float) -> list[float]:
    """Lower the degree on ``[0, end]`` with Chebyshev polynomials, which stay in ±1."""
    chebyshev = [np.array([1.0]), np.array([-1.0, 2.0 / end])]
    while len(chebyshev) < len(coefficients):
        raised = 2.0 * np.convolve(chebyshev[1], chebyshev[-1])
        chebyshev.append(raised - np.pad(chebyshev[-2], (0, 2)))
    for polynomial in reversed(chebyshev):
        multiple = coefficients[-1] / polynomial[-1]
        allowed_error -= abs(multiple)
        if allowed_error < 0:
            break
        coefficients = (coefficients - multiple * polynomial)[:-1].tolist()
    return coefficients
