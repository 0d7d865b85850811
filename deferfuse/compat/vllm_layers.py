"""What vLLM's layers keep under private names."""

from typing import Any


def cache_scales_of(attention: Any) -> tuple[float, float]:
    """By which a checkpoint wants keys and values divided, in a cache of float8."""
    return attention._k_scale_float, attention._v_scale_float
