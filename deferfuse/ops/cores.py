"""Marks the ops of a pinned stream for one kind of a TPU's cores."""

from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

from jax.experimental.compute_on import compute_on

from deferfuse.backends.pjrt import client
from deferfuse.ops.registry import OpSpec


def pinned(lowering: OpSpec, pin: str) -> OpSpec:
    """The same lowering under another name, so that the pin is part of the key."""

    @wraps(lowering.function)
    def function(*arguments: Any, **keywords: Any) -> Any:
        cores = client.backend().cores.get(pin)
        with nullcontext() if cores is None else compute_on(cores):
            return lowering.function(*arguments, **keywords)

    function.__qualname__ = f"{lowering.function.__qualname__}@{pin}"
    return replace(lowering, function=function)
