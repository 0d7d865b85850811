"""Marks the ops of a pinned stream for one kind of a TPU's cores."""

from dataclasses import replace
from functools import wraps
from typing import Any

from jax.experimental.compute_on import compute_on

from deferfuse.ops.registry import Lowering
from deferfuse.xla.client import platform

_COMPUTE_TYPES = {"dense": "device", "sparse": "tpu_sparsecore"}


def pinned(lowering: Lowering, pin: str) -> Lowering:
    """The same lowering under another name, so that the pin is part of the key."""

    @wraps(lowering.function)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if platform() != "tpu":
            return lowering.function(*arguments, **keywords)
        with compute_on(_COMPUTE_TYPES[pin]):
            return lowering.function(*arguments, **keywords)

    function.__qualname__ = f"{lowering.function.__qualname__}@{pin}"
    return replace(lowering, function=function)
