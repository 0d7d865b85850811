"""Attention by tiles of scores: memory is linear in the length, and masked tiles are skipped.

Arrays are (batch, head, position, feature). A *strip* is one row of tiles, of one head of one batch
entry. A pass takes several strips, and each round of its loop takes the next live tile of each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.ops.dtypes import INT32, cast, computation_dtype, widen
from deferfuse.ops.nn.tiled.tiles import SKIPPED, Tiles
from deferfuse.ops.rounding import hidden_zero, rounded
from deferfuse.ops.sizes import fitted

TILE = 128
# The scores of one round. On a CPU they should stay in its cache. Elsewhere a round has a cost.
_MOST_SCORES_ON_HOST, _MOST_SCORES = 2**18, 2**24


class Place(NamedTuple):
    """Where a round's tiles lie. The first axis of each array counts the tiles."""

    batch: Array
    head: Array
    # The position of each query and key. Those past the end repeat the last.
    rows: Array
    columns: Array
    states: Array  # of each score's block


class Scoring(Protocol):
    """What becomes of the scaled products of queries and keys."""

    def forward(self, scores: Array, place: Place) -> tuple[Array, Array, list[Array]]:
        """The scores, which of them count, and whether each of the scoring's checks failed."""

    def backward(self, scores: Array, slopes: Array, place: Place) -> tuple[Array, list[Array]]:
        """The gradient of the products, and this round's share of any further gradients."""


@dataclass(frozen=True)
class Blockwise:
    tiles: Tiles
    scoring: Scoring
    scale: float
    precision: str
    query: Array
    key: Array
    value: Array

    def _product(self, left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
        return lax.dot_general(
            cast(left, right.dtype),
            right,
            (((left_axis,), (right_axis,)), ((0,), (0,))),
            precision=self.precision,
            preferred_element_type=computation_dtype(right.dtype),
        )

    @cached_property
    def _grid(self) -> tuple[int, ...]:
        """Strips of one row come together, since they tend to have as many live tiles."""
        return self.tiles.words.shape[2], *self.query.shape[:2]

    @cached_property
    def _strips_in_a_pass(self) -> int:
        most = _MOST_SCORES_ON_HOST if client.backend().is_host else _MOST_SCORES
        count, fitting = math.prod(self._grid), max(most // math.prod(self.tiles.shape), 1)
        return next(each for each in range(min(fitting, count), 0, -1) if count % each == 0)

    def _by_pass(self, array: Array) -> Array:
        rows, height = self._grid[0], self.tiles.shape[0]
        array = fitted(array, (*array.shape[:2], rows * height))
        array = jnp.moveaxis(array.reshape(*array.shape[:2], rows, height, -1), 2, 0)
        return array.reshape(-1, self._strips_in_a_pass, *array.shape[3:])

    def _by_head(self, array: Array) -> Array:
        array = jnp.moveaxis(array.reshape(*self._grid, self.tiles.shape[0], -1), 0, 2)
        array = array.reshape(*array.shape[:2], -1, array.shape[4])
        return array[:, :, : self.query.shape[2]]

    def _by_column(self, array: Array) -> Array:
        width = self.tiles.shape[1]
        array = fitted(array, (*array.shape[:2], self.tiles.words.shape[3] * width))
        return array.reshape(-1, width, array.shape[3])

    def _strips(self) -> list[Array]:
        """For each pass: its strips' rows, batch entries and heads."""
        counts = [lax.broadcasted_iota(INT32, self._grid, axis) for axis in range(3)]
        return [each.reshape(-1, self._strips_in_a_pass) for each in counts]

    def _rounds(self, strips: Sequence[Array], order: Array, step: Any, state: Any) -> Any:
        """Fold `step(state, place, index)` over live tiles. `index` finds their keys."""
        (row, batch, head), tiles, key = strips, self.tiles, self.key
        own = batch % len(tiles.words), head % tiles.words.shape[1], row
        words, order = (each.at[own].get(mode="promise_in_bounds") for each in (tiles.words, order))
        key_head = batch % len(key) * key.shape[1] + head // (self._grid[2] // key.shape[1])
        inner = [jnp.arange(size, dtype=INT32) for size in tiles.shape]
        ends = self.query.shape[2], key.shape[2]

        def one(count: Array, state: Any) -> Any:
            column = lax.dynamic_index_in_dim(order, count, 1)
            word = jnp.take_along_axis(words, column, 1, mode="promise_in_bounds")
            rows, columns = (
                row[:, None] * len(inner[0]) + inner[0],
                column * len(inner[1]) + inner[1],
            )
            states = tiles.states(word[:, None], inner[0][:, None], inner[1])
            if ends[0] % len(inner[0]) or ends[1] % len(inner[1]):
                is_inside = (rows < ends[0])[:, :, None] & (columns < ends[1])[:, None]
                states = jnp.where(is_inside, states, SKIPPED)
            positions = jnp.minimum(rows, ends[0] - 1), jnp.minimum(columns, ends[1] - 1)
            # A strip that has run out takes zeros, since what it skips may hold anything.
            index = jnp.where(word[:, 0] != 0, key_head * words.shape[1] + column[:, 0], 2**31 - 1)
            return step(state, Place(batch, head, *positions, states), index)

        return lax.fori_loop(jnp.int32(0), jnp.sum(words != 0, 1, INT32).max(), one, state)

    def _scores(
        self, queries: Array, keys: Array, place: Place
    ) -> tuple[Array, Array, list[Array]]:
        products = self._product(queries, keys, 2, 2) * self.scale
        scores, counts, failures = self.scoring.forward(products, place)
        # Contracted into the subtraction of its peak, a large score would differ from itself.
        scores = rounded(cast(scores, products.dtype), hidden_zero())
        return products, jnp.where(counts, scores, -jnp.inf), failures

    def forward(self, check_count: int = 0) -> tuple[Array, Array, Array, list[Array]]:
        """The output, each query's log-sum-exp and highest score, and the checks' failures."""
        keys, values = map(self._by_column, (self.key, self.value))
        order, wide = self.tiles.live_first(), computation_dtype(self.query.dtype)

        def run(failed: list[Array], given: Sequence[Array]) -> Any:
            queries, *strips = given

            def step(state: Any, place: Place, index: Array) -> Any:
                peak, total, weighted, failed = state
                _, scores, failures = self._scores(queries, _tiles_at(keys, index), place)
                scores = client.backend().computed_once(scores)
                highest = jnp.maximum(peak, jnp.max(scores, 2, keepdims=True))
                shift = jnp.where(highest == -jnp.inf, 0, highest)
                powers, decay = jnp.exp(scores - shift), jnp.exp(peak - shift)
                total = total * decay + jnp.sum(powers, 2, keepdims=True)
                weighted = weighted * decay + self._product(powers, _tiles_at(values, index), 2, 1)
                return highest, total, weighted, list(map(jnp.logical_or, failed, failures))

            total = jnp.zeros((*queries.shape[:2], 1), wide)
            weighted = jnp.zeros((*queries.shape[:2], values.shape[2]), wide)
            state = total - jnp.inf, total, weighted, failed
            peak, total, weighted, failed = self._rounds(strips, order, step, state)
            # A query that may attend to nothing gives zeros.
            output = cast(weighted / jnp.where(total == 0, 1, total), queries.dtype)
            return failed, (output, peak + jnp.log(total), peak)

        given = self._by_pass(self.query), *self._strips()
        failed, results = lax.scan(run, [jnp.zeros((), bool)] * check_count, given)
        output, log_total, peak = map(self._by_head, results)
        return output, log_total[..., 0], peak[..., 0], failed

    def backward(
        self, gradient: Array, log_total: Array, average: Array, further: Sequence[Array] = ()
    ) -> list[Array]:
        """The gradients of the query, key and value, then the scoring's, added to `further`.

        `average` is, for each query, what the softmax subtracts from its weights' gradients.
        """
        keys, values = map(self._by_column, (self.key, self.value))
        order = self.tiles.live_first()

        def run(sums: list[Array], given: Sequence[Array]) -> Any:
            queries, gradients, log_totals, averages, *strips = given

            def step(state: list[Array], place: Place, index: Array) -> list[Array]:
                of_query, of_key, of_value, *further = state
                own_keys = _tiles_at(keys, index)
                products, scores, _ = self._scores(queries, own_keys, place)
                weights = client.backend().computed_once(jnp.exp(scores - log_totals))
                of_weights = self._product(gradients, _tiles_at(values, index), 2, 2)
                slopes = weights * (of_weights - averages)
                slopes, shares = self.scoring.backward(products, slopes, place)
                slopes = jnp.where(weights == 0, 0, slopes)
                return [
                    of_query + self._product(slopes, own_keys, 2, 1),
                    of_key.at[index].add(self._product(slopes, queries, 1, 1), mode="drop"),
                    of_value.at[index].add(self._product(weights, gradients, 1, 1), mode="drop"),
                    *map(jnp.add, further, shares),
                ]

            state = [widen(jnp.zeros_like(queries)), *sums]
            of_query, *sums = self._rounds(strips, order, step, state)
            return sums, cast(of_query * self.scale, queries.dtype)

        log_total = jnp.where(log_total == -jnp.inf, 0, log_total)
        given = *map(self._by_pass, (self.query, gradient, log_total, average)), *self._strips()
        sums = [widen(jnp.zeros_like(keys)), widen(jnp.zeros_like(values)), *further]
        sums, of_query = lax.scan(run, sums, given)
        of_key, of_value = (
            each.reshape(*self.key.shape[:2], -1, each.shape[2])[:, :, : self.key.shape[2]]
            for each in sums[:2]
        )
        return [self._by_head(of_query), of_key * self.scale, of_value, *sums[2:]]


def _tiles_at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="fill", fill_value=0)


def average_of(gradient: Array, output: Array) -> Array:
    return jnp.sum(widen(gradient) * widen(output), -1)
