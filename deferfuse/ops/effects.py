"""Keeps a module's side effects, and keeps them in order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# PjRt runs a CPU program of fewer flops on the caller's thread, which a late rank would block.
_FLOPS = 1024


class Chain:
    """A False that the compiler cannot foresee, and that passes through each effect in turn.

    XLA knows only data: it drops a collective whose result is unused, and sorts the rest freely.
    """

    def __init__(self) -> None:
        self._unknown = jnp.any(lax.optimization_barrier(jnp.zeros(2 * _FLOPS, bool)))
        self.link = self._unknown

    def before(self, operands: list[Any]) -> list[Any]:
        operands, self.link = lax.optimization_barrier((operands, self.link))
        return operands

    def after(self, results: Sequence[Array]) -> None:
        for result in results:
            if result.size:
                first = result[(0,) * result.ndim]
                self.link |= self._unknown & (first != jnp.zeros_like(first))
