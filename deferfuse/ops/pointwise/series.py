"""Evaluates smooth functions that XLA lacks, by Chebyshev series fitted to SciPy's."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_DEGREE = 32


def fitted(function: Callable[[Any, Any], Any], array: Array, low: float, high: float) -> Array:
    """`function(scipy.special, x)` at the elements of `array`, right only from `low` to `high`."""
    from scipy import special  # which JAX depends on, and which is slow to import

    middle, radius = (high + low) / 2, (high - low) / 2
    series = np.polynomial.chebyshev.chebinterpolate(
        lambda nodes: function(special, middle + radius * nodes), _DEGREE
    )
    negligible = float(jnp.finfo(array.dtype).eps) * np.abs(series).max() / 16
    first, *rest = np.polynomial.chebyshev.chebtrim(series, negligible).tolist()
    position = (array - middle) / radius
    # Clenshaw's recurrence.
    newer = older = jnp.zeros_like(array)
    for coefficient in reversed(rest):
        newer, older = coefficient + 2 * position * newer - older, newer
    return first + position * newer - older
