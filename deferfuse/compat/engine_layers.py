"""What the layers of vLLM and SGLang keep under private names."""

from typing import Any


def cache_scales_of(attention: Any) -> tuple[float, float]:
    """By which a checkpoint, in vLLM, wants keys and values divided, in a cache of float8."""
    return attention._k_scale_float, attention._v_scale_float


def forbid_updates(layer: Any, message: str) -> None:
    """SGLang then refuses to update the model's weights, before it has written any."""
    layer._derived_weight_cache_error = message
