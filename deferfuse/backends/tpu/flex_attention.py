"""FlexAttention's kernel for the TPU: flash attention, with the user's functions of each score.

Two tables go ahead of the grid, in scalar memory. One has each tile's word, which says what is
masked. The other names a live tile for each step, so that a skipped tile is not fetched.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from deferfuse.backends.tpu import staging
from deferfuse.backends.tpu.flash_attention import LANES, FlashAttention, Locate, Ref, as_column

logger = logging.getLogger("deferfuse")

TILE = 512
_MOST_TILES = 2**16  # the two tables then take half of the scalar memory
_SKIPPED, _FULL = 0, 2


class _Tile(NamedTuple):
    word: Array
    vectors: Sequence[Ref]


def _nearest_live(words: Array, axis: int) -> Array:
    """Along an axis, the next tile that is live, or failing that the last one."""
    places = lax.broadcasted_iota(jnp.int32, words.shape, axis)
    last = jnp.max(jnp.where(words != 0, places, 0), axis, keepdims=True)
    return lax.cummin(jnp.where(words != 0, places, last), axis, reverse=True)


@dataclass(frozen=True)
class _Kernel(FlashAttention):
    """Its `mask` is the words and then the vectors, or within the kernel a `_Tile`."""

    tile: tuple[int, int]
    states: Callable[..., Array]
    functions: tuple[staging.Inner, ...]  # of the score, of the mask, and perhaps of the gradient
    empty_log_total: ClassVar[float] = -jnp.inf

    @property
    def _sizes(self) -> tuple[int, int]:
        return self.tile

    def _is_live(self, row: Array, column: Array, mask: _Tile) -> Array:
        return mask.word != 0

    def _run(self, which: int, mask: _Tile, *tiles: Array) -> Array:
        start = sum(len(each.by_row) for each in self.functions[:which])
        function = self.functions[which]
        pairs = zip(islice(mask.vectors, start, None), function.by_row, strict=False)
        vectors = (as_column(each) if by_row else each[...] for each, by_row in pairs)
        return function(self.tile, *tiles, *vectors)

    def _masked(self, scores: Array, row: Array, column: Array, mask: _Tile) -> Array:
        rows, columns = (lax.broadcasted_iota(jnp.int32, self.tile, axis) for axis in (0, 1))
        states = self.states(mask.word, rows, columns)
        counts = (states == _FULL) | ((states != _SKIPPED) & (self._run(1, mask) != 0))
        counts &= row * self.tile[0] + rows < self.query_shape[2]
        return jnp.where(counts, self._run(0, mask, scores).astype(jnp.float32), -jnp.inf)

    def _of_products(self, products: Array, weights: Array, slopes: Array, mask: _Tile) -> Array:
        return jnp.where(weights == 0, 0, self._run(2, mask, products, slopes))

    def _mask_inputs(self, mask: Sequence[Array]) -> Any:
        by_row = (each for function in self.functions for each in function.by_row)
        return [
            ("total", self._padded(each, rows=3))
            if along
            else ("mask", self._padded(each, columns=3))
            for each, along in zip(mask[1:], by_row, strict=True)
        ]

    def _call(self, kernel: Any, grid: Any, locate: Locate, mask: Any, *others: Any) -> list[Array]:
        words, by_query = mask[0], len(grid) == 4

        def entry(*step: Any) -> Any:
            place = locate(*step)
            index = 0
            for at, size in zip(place, words.shape, strict=True):
                index = index * size + (at if size > 1 else 0)
            return index

        def fetched(*step: Any) -> tuple[Any, ...]:
            *step_, _, nearest = step
            batch, head, row, column = locate(*step_)
            live = nearest[entry(*step_)]
            return (batch, head, row, live) if by_query else (batch, head, live, column)

        def with_word(table: Ref, _: Ref, vectors: Sequence[Ref], *references: Ref) -> None:
            word = table[entry(*map(pl.program_id, range(len(grid))))]
            kernel(_Tile(word, vectors), *references)

        with_word.__name__ = kernel.__name__
        tables = words.ravel(), _nearest_live(words, 3 if by_query else 2).ravel()
        inputs, outputs, scratch = others
        return super()._call(with_word, grid, fetched, mask, inputs, outputs, scratch, tables)

    def forward_from(self, *arrays: Array) -> list[Array]:
        return self.forward(arrays[:-3], *arrays[-3:])

    def backward_from(self, *arrays: Array) -> list[Array]:
        return self.gradients(arrays[:-6], *arrays[-6:])


@dataclass(frozen=True)
class FlexCall:
    kernel: _Kernel
    operands: list[Array]  # those that come before the keys
    failures: list[Array]  # of the functions' checks
    fits: Array  # whether the kernel's 32-bit integers are enough

    @classmethod
    def of(
        cls, functions: Sequence[Callable[..., Any]], tiles: Any, scale: float, *settings: Any
    ) -> "FlexCall | None":
        """None if the kernel does not apply. `settings` are `FlashAttention`'s last three."""
        _, query_shape, key_shape = settings
        if tiles.words.size > _MOST_TILES or any(at % LANES or at > TILE for at in tiles.shape):
            return None
        stage = partial(staging.stage, sizes=(*query_shape[:3], key_shape[2]))
        try:
            staged = list(map(stage, functions, (1, 0, 2)))
        except staging.Unstageable as reason:
            logger.info("FlexAttention does without its kernel, which cannot compute %s", reason)
            return None
        states, inner = replace(tiles, words=None).states, tuple(each.inner for each in staged)
        return cls(
            _Kernel(False, scale, *settings, tiles.shape, states, inner),  # type: ignore[call-arg]
            [tiles.words, *(vector for each in staged for vector in each.vectors)],
            [failed for each in staged for failed in each.failures],
            reduce(jnp.logical_and, (each.fits for each in staged)),
        )
