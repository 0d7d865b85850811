"""Causal attention of a step's new tokens over a paged cache.

The tokens of all sequences lie end to end: those of sequence `s` begin at `starts[s]`, and bring
its length to `lengths[s]`. `table[s]` lists its pages. Sequences that are only padding come last,
and have no tokens. The cache is (page, place, 2 x head, feature), each head's key before its value.
Its last two axes may be one, and it may be narrower than the queries.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from deferfuse.numerics.groups import strips_of, take


class Strips(NamedTuple):
    """Each is some neighbouring tokens of one sequence."""

    owner: Array
    row: Array  # of the first, among the step's tokens
    position: Array  # and in its sequence
    size: Array  # 0 for a strip after the last


@dataclass(frozen=True)
class Paged:
    query: Array  # (token, head, feature)
    cache: Array
    table: Array
    lengths: Array
    starts: Array
    scale: float
    window: int | None
    soft_cap: float | None
    precision: str

    @property
    def reach(self) -> int:
        """A token sees this many, itself among them."""
        return self.window or 2**30

    @property
    def key_heads(self) -> int:
        return prod(self.cache.shape[2:]) // (2 * self.query.shape[2])

    def strips(self, counts: Array, height: int, numbers: Array) -> Strips:
        """`counts` has each sequence's new tokens, or 0 to leave it out."""
        owner, first, size = strips_of(counts, height, numbers)
        position = take(self.lengths - counts, owner) + first
        return Strips(owner, take(self.starts, owner) + first, position, size)

    def scores(self, products: Array, distance: Array) -> Array:
        """`distance` is how far each key lies before its query."""
        scores = products * self.scale
        if self.soft_cap is not None:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        return jnp.where((distance >= 0) & (distance < self.reach), scores, -jnp.inf)

    def without_padding(self, output: Array) -> Array:
        """A kernel does not write the rows of tokens that are padding."""
        return jnp.where((jnp.arange(len(output)) < self.starts[-1])[:, None, None], output, 0)
