"""Scaled dot-product attention by tiles, on arrays that may be padded past their true lengths."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops.dtypes import INT32, cast
from deferfuse.ops.nn.tiled.blockwise import TILE, Blockwise, Place, average_of
from deferfuse.ops.nn.tiled.tiles import SKIPPED, Tiles, covering
from deferfuse.ops.sizes import fitted


@dataclass(frozen=True)
class Scoring:
    causal: bool
    mask: Array | None  # it has four axes
    # The true lengths.
    rows: Array
    columns: Array

    def forward(self, scores: Array, place: Place) -> tuple[Array, Array, list[Array]]:
        rows, columns = place.rows[:, :, None], place.columns[:, None]
        counts = (place.states != SKIPPED) & (columns < self.columns)
        if (mask := self.mask) is not None:
            # A start is clamped, so an axis of size 1 is broadcast.
            sizes = 1, 1, *map(min, scores.shape[1:], mask.shape[2:])
            starts = place.batch, place.head, place.rows[:, 0], place.columns[:, 0]
            parts = jax.vmap(lambda *start: lax.dynamic_slice(mask, start, sizes))(*starts)
            scores = scores + cast(parts[:, 0, 0], scores.dtype)
        return scores, counts & (columns <= rows) if self.causal else counts, []

    def backward(self, scores: Array, slopes: Array, place: Place) -> tuple[Array, list[Array]]:
        return slopes, []


def _blockwise(scoring: Scoring, scale: float, precision: str, *arrays: Array) -> Blockwise:
    key, value, query = arrays
    grid = [covering(each.shape[2], TILE) for each in (query, key)]
    rows, columns = (lax.broadcasted_iota(INT32, (1, 1, *grid), axis) for axis in (2, 3))
    is_live = (rows * TILE < scoring.rows) & (columns * TILE < scoring.columns)
    words = (is_live & (columns <= rows) if scoring.causal else is_live).astype(INT32)
    if (mask := scoring.mask) is not None:
        sides = (
            size if size == 1 else count * TILE
            for size, count in zip(mask.shape[2:], grid, strict=True)
        )
        scoring = Scoring(
            scoring.causal, fitted(mask, (*mask.shape[:2], *sides)), scoring.rows, scoring.columns
        )
    tiles = Tiles(words, (TILE, TILE), (TILE, TILE))
    return Blockwise(tiles, scoring, scale, precision, query, key, value)


def forward(scoring: Scoring, scale: float, precision: str, *arrays: Array) -> list[Array]:
    """`arrays` are the keys, the values and the queries."""
    output, log_total, _, _ = _blockwise(scoring, scale, precision, *arrays).forward()
    return [output, jnp.where(log_total == -jnp.inf, 0, log_total)]


def backward(scoring: Scoring, scale: float, precision: str, *arrays: Array) -> list[Array]:
    *operands, gradient, output, log_total = arrays
    blockwise = _blockwise(scoring, scale, precision, *operands)
    return blockwise.backward(gradient, log_total[..., 0], average_of(gradient, output))
