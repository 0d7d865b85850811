"""The scoring of `scaled_dot_product_attention`: its masks, its padding and its dropout."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from deferfuse.numerics.attention.calls import STATIC, Place
from deferfuse.numerics.attention.tiles import Tiles

RANDOM_BITS = 24
# The shifts and multipliers of MurmurHash3's finalizer.
_MIXING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))


class Dropout(NamedTuple):
    """The generator draws a word for each query and each key, and a score mixes its two.

    A draw for each score would take a kernel ten times as long as its products do.
    """

    of_rows: Array  # int32, as are the next two
    of_columns: Array
    threshold: Array  # of `RANDOM_BITS`, below which a weight is dropped
    factor: Array

    def factors(self) -> Array:
        bits = self.of_rows + self.of_columns
        for shift, multiplier in _MIXING:
            bits ^= lax.shift_right_logical(bits, np.int32(shift))
            bits *= np.uint32(multiplier).astype(np.int32)
        bits = lax.shift_right_logical(bits, np.int32(32 - RANDOM_BITS))
        return jnp.where(bits >= self.threshold, self.factor, 0)


@register_dataclass
@dataclass(frozen=True)
class Masking:
    causal: bool = field(metadata=STATIC)
    mask: Array | None = None  # it is added
    dropout: Dropout | None = None
    gain: Array | None = None  # a further scale, which is known only at run time
    # The true counts of queries and of keys, if the arrays are padded.
    lengths: tuple[Array, Array] | None = None
    # For each query, its first key and the one after its last.
    spans: tuple[Array, Array] | None = None

    def tiles(self, lengths: tuple[int, int], wanted: int, unit: int) -> Tiles:
        tiles = Tiles.of(jnp.ones((1, 1, 1, 1), np.int32), lengths, lengths, wanted, unit)
        rows, columns = (
            lax.broadcasted_iota(np.int32, tiles.words.shape, axis) * size
            for axis, size in zip((2, 3), tiles.shape, strict=True)
        )
        true = self.lengths or lengths
        is_live = (rows < true[0]) & (columns < true[1])
        if self.causal:
            is_live &= columns < rows + tiles.shape[0]
        if self.spans is not None:
            first, end = (
                tiles.whole(each, 0).reshape(1, 1, -1, tiles.shape[0]) for each in self.spans
            )
            first = jnp.where(first < end, first, tiles.extent[1]).min(3, keepdims=True)
            is_live &= (columns + tiles.shape[1] > first) & (columns < end.max(3, keepdims=True))
        return Tiles(is_live.astype(np.int32), tiles.shape, tiles.block)

    def forward(self, products: Array, place: Place) -> tuple[Array, Any, list[Array]]:
        counts: Any = place.columns <= place.rows if self.causal else True
        if self.lengths is not None:
            counts &= place.columns < self.lengths[1]
        if self.spans is not None:
            counts &= (place.columns >= self.spans[0]) & (place.columns < self.spans[1])
        if self.gain is not None:
            # The selection keeps the product from being contracted into a later subtraction.
            products = jnp.where(self.gain == 1, products, products * self.gain)
        masked = products if self.mask is None else products + self.mask.astype(products.dtype)
        return masked, counts, []

    def dropped(self, weights: Array) -> Array:
        return weights if self.dropout is None else weights * self.dropout.factors()

    def backward(
        self, products: Array, weights: Array, slopes: Array, place: Place
    ) -> tuple[Array, list[Array]]:
        return slopes if self.gain is None else slopes * self.gain, []
