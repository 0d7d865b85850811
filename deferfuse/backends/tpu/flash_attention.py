"""Flash attention for the TPU, in Pallas: the scores exist one block at a time, in VMEM.

JAX's own kernels do not fit PyTorch's op. They take an additive mask only at its full size, give
no zeros for a row that is wholly masked, and keep the backward pass's residuals to themselves.

Arrays are (batch, head, position, feature). A mask has four axes, and any but the last may be 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

LANES = 128
# At most, on each side of a block of scores. The backward pass holds four such, of 1 MiB each.
_BLOCK = 512

Ref = Any
# From a step of the grid to its batch entry, query head, block of queries and block of keys.
Locate = Callable[..., tuple[Any, Any, Any, Any]]


def _block_size(length: int) -> int:
    return pl.cdiv(length, pl.cdiv(length, _BLOCK) * LANES) * LANES


def as_column(row: Ref) -> Array:
    """A number for each query is stored as a row, since a column would be padded to 128 lanes."""
    return jnp.expand_dims(row[0], -1)


@dataclass(frozen=True)
class FlashAttention:
    causal: bool
    scale: float
    precision: str
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    empty_log_total: ClassVar[float] = 0  # of a query that may attend to nothing

    @property
    def _group(self) -> int:
        return self.query_shape[1] // self.key_shape[1]

    @property
    def _counts(self) -> tuple[int, int]:
        height, width = self._sizes
        return pl.cdiv(self.query_shape[2], height), pl.cdiv(self.key_shape[2], width)

    @property
    def _sizes(self) -> tuple[int, int]:
        return _block_size(self.query_shape[2]), _block_size(self.key_shape[2])

    def _padded(self, array: Array, rows: int | None = None, columns: int | None = None) -> Array:
        """To whole blocks, along its axes of queries and of keys."""
        widths = [(0, 0)] * array.ndim
        for axis, size in zip((rows, columns), self._sizes, strict=True):
            if axis is not None:
                widths[axis] = 0, -array.shape[axis] % size
        return jnp.pad(array, widths)

    def _product(self, left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
        axes = ((left_axis,), (right_axis,)), ((), ())
        dot = partial(lax.dot_general, dimension_numbers=axes, preferred_element_type=jnp.float32)
        if right.dtype == jnp.float32 and self.precision == "highest":
            return dot(left, right, precision="highest")
        dot = partial(dot, precision="default")
        left_high, right_high = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        if right.dtype == jnp.bfloat16 or self.precision == "default":
            return dot(left_high, right_high)
        # Mosaic has no setting for three passes.
        left_low = (left - left_high.astype(jnp.float32)).astype(jnp.bfloat16)
        right_low = (right - right_high.astype(jnp.float32)).astype(jnp.bfloat16)
        return dot(left_high, right_low) + dot(left_low, right_high) + dot(left_high, right_high)

    def _masked(self, scores: Array, row: Array, column: Array, mask: Any) -> Array:
        return scores + mask[0][...].astype(jnp.float32) if mask else scores

    def _of_products(self, products: Array, weights: Array, slopes: Array, mask: Any) -> Array:
        """The gradient of what `_masked` took, given that of what it gave."""
        return slopes

    def _products(self, query: Ref, key: Ref) -> Array:
        return self._product(query[...], key[...], 1, 1) * self.scale

    def _scores(self, products: Array, row: Array, column: Array, mask: Any) -> Array:
        scores = self._masked(products, row, column, mask)
        height, width = self._sizes
        columns = column * width + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        if self.causal:
            rows = row * height + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
            scores = jnp.where(columns <= rows, scores, -jnp.inf)
        if self.key_shape[2] < self._counts[1] * width:
            scores = jnp.where(columns < self.key_shape[2], scores, -jnp.inf)
        return scores

    def _last_column(self, row: Any) -> Any:
        """The last block of keys that a block of queries may see."""
        (height, width), last = self._sizes, self._counts[1] - 1
        return jnp.minimum(lax.div((row + 1) * height - 1, width), last) if self.causal else last

    def _is_live(self, row: Array, column: Array, mask: Any) -> Array:
        is_live: Array = column <= self._last_column(row)
        return is_live

    def _by_query(self, batch: Any, head: Any, row: Any, column: Any) -> tuple[Any, ...]:
        # A block that is skipped keeps the index of its neighbour, and so is not fetched.
        return batch, head, row, jnp.minimum(column, self._last_column(row))

    def _by_key(self, batch: Any, head: Any, column: Any, member: Any, row: Any) -> tuple[Any, ...]:
        if self.causal:
            height, width = self._sizes
            row = jnp.clip(lax.div(column * width, height), row, self._counts[0] - 1)
        return batch, head * self._group + member, row, column

    def _spec(self, role: str, shape: Sequence[int], locate: Locate) -> pl.BlockSpec:
        height, width = self._sizes
        block = {
            "query": (height, shape[3]),
            "key": (width, shape[3]),
            "total": (1, height),
            "mask": (min(height, shape[2]), width),
        }[role]

        def index(*step: Any) -> tuple[Any, ...]:
            batch, head, row, column = locate(*step)
            places = {
                "query": (batch, head, row, 0),
                "key": (batch, lax.div(head, self._group), column, 0),
                "total": (batch, head, 0, row),
                "mask": (batch, head, row, column),
            }[role]
            return tuple(at if size > 1 else 0 for at, size in zip(places, shape, strict=True))

        return pl.BlockSpec((None, None, *block), index)

    def _call(
        self,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        locate: Locate,
        mask: Any,
        inputs: Sequence[tuple[str, Any]],
        outputs: Sequence[tuple[str, Any]],
        scratch: Sequence[tuple[int, int]],
        tables: Sequence[Array] = (),
    ) -> list[Array]:
        """The grid's first three axes are independent, and a kernel sums over the others."""
        semantics: Any = ["parallel"] * 3 + ["arbitrary"] * (len(grid) - 3)
        masks = self._mask_inputs(mask)

        def specs(arrays: Sequence[tuple[str, Any]]) -> list[pl.BlockSpec]:
            return [self._spec(role, each.shape, locate) for role, each in arrays]

        results = pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for _, each in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(tables),
                grid,
                [specs(masks), *specs(inputs)],
                specs(outputs),
                [pltpu.VMEM(shape, jnp.float32) for shape in scratch],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            name=f"flash_attention{kernel.__name__}",
        )(*tables, [each for _, each in masks], *(each for _, each in inputs))
        return list(results)

    def _mask_inputs(self, mask: Any) -> list[tuple[str, Array]]:
        if mask is None:
            return []
        if mask.shape[2] == 1:
            return [("mask", self._padded(mask, columns=3).astype(jnp.float32))]
        return [("mask", self._padded(mask, 2, 3))]

    def _operands(self, key: Array, value: Array, query: Array) -> list[Any]:
        by_key = (("key", self._padded(each, columns=2)) for each in (key, value))
        return [("query", self._padded(query, 2)), *by_key]

    def _forward(self, mask: Ref, query: Ref, key: Ref, value: Ref, *others: Ref) -> None:
        output, log_total, peak, total, weighted = others
        row, column = pl.program_id(2), pl.program_id(3)

        @pl.when(column == 0)
        def start() -> None:
            peak[...] = jnp.full(peak.shape, -jnp.inf, jnp.float32)
            total[...], weighted[...] = jnp.zeros(total.shape), jnp.zeros(weighted.shape)

        @pl.when(self._is_live(row, column, mask))
        def add_block() -> None:
            scores = self._scores(self._products(query, key), row, column, mask)
            highest = jnp.maximum(peak[...], jnp.max(scores, 1, keepdims=True))
            shift = jnp.where(highest == -jnp.inf, 0, highest)
            powers, decay = jnp.exp(scores - shift), jnp.exp(peak[...] - shift)
            peak[...] = highest
            total[...] = total[...] * decay + jnp.sum(powers, 1, keepdims=True)
            weighted[...] = weighted[...] * decay + self._product(powers, value[...], 1, 0)

        @pl.when(column == self._counts[1] - 1)
        def finish() -> None:
            # A query that may attend to nothing gives zeros.
            divisor = jnp.where(total[...] == 0, 1, total[...])
            output[...] = (weighted[...] / divisor).astype(output.dtype)
            empty = self.empty_log_total
            logarithm = jnp.where(total[...] == 0, empty, peak[...] + jnp.log(divisor))
            log_total[...] = jnp.broadcast_to(logarithm, (len(logarithm), LANES)).T[:1]

    def forward(self, mask: Any, key: Array, value: Array, query: Array) -> list[Array]:
        inputs = self._operands(key, value, query)
        padded, height = inputs[0][1], self._sizes[0]
        totals = jax.ShapeDtypeStruct((*padded.shape[:2], 1, padded.shape[2]), jnp.float32)
        output, log_total = self._call(
            self._forward,
            (*query.shape[:2], *self._counts),
            self._by_query,
            mask,
            inputs,
            [("query", padded), ("total", totals)],
            [(height, 1), (height, 1), (height, query.shape[3])],
        )
        return [output[:, :, : query.shape[2]], log_total[:, :, 0, : query.shape[2]]]

    def _slopes(self, row: Array, column: Array, inputs: Sequence[Ref]) -> tuple[Array, Array]:
        """A block's weights, and the gradient of its scores."""
        mask, query, key, value, gradient, log_total, average = inputs
        products = self._products(query, key)
        weights = jnp.exp(self._scores(products, row, column, mask) - as_column(log_total))
        of_weights = self._product(gradient[...], value[...], 1, 1)
        slopes = weights * (of_weights - as_column(average))
        return weights, self._of_products(products, weights, slopes, mask)

    def _query_gradient(self, *references: Ref) -> None:
        *inputs, of_query, running = references
        row, column = pl.program_id(2), pl.program_id(3)

        @pl.when(column == 0)
        def start() -> None:
            running[...] = jnp.zeros(running.shape)

        @pl.when(self._is_live(row, column, inputs[0]))
        def add_block() -> None:
            key, (_, slopes) = inputs[2], self._slopes(row, column, inputs)
            running[...] += self._product(slopes, key[...], 1, 0)

        @pl.when(column == self._counts[1] - 1)
        def finish() -> None:
            of_query[...] = (running[...] * self.scale).astype(of_query.dtype)

    def _key_gradients(self, *references: Ref) -> None:
        *inputs, of_key, of_value, running_key, running_value = references
        column, member, row = pl.program_id(2), pl.program_id(3), pl.program_id(4)

        @pl.when((member == 0) & (row == 0))
        def start() -> None:
            running_key[...] = running_value[...] = jnp.zeros(running_key.shape)

        @pl.when(self._is_live(row, column, inputs[0]))
        def add_block() -> None:
            query, gradient = inputs[1], inputs[4]
            weights, slopes = self._slopes(row, column, inputs)
            running_key[...] += self._product(slopes.T, query[...], 1, 0)
            running_value[...] += self._product(weights.T, gradient[...], 1, 0)

        @pl.when((member == self._group - 1) & (row == self._counts[0] - 1))
        def finish() -> None:
            of_key[...] = (running_key[...] * self.scale).astype(of_key.dtype)
            of_value[...] = running_value[...].astype(of_value.dtype)

    def backward(self, mask: Array | None, key: Array, value: Array, *others: Array) -> list[Array]:
        query, gradient, output, log_total = others
        average = jnp.sum(gradient.astype(jnp.float32) * output.astype(jnp.float32), -1)
        return self.gradients(mask, key, value, query, gradient, log_total[..., 0], average)

    def gradients(self, mask: Any, key: Array, value: Array, *others: Array) -> list[Array]:
        query, gradient, *totals = others
        inputs = [
            *self._operands(key, value, query),
            ("query", self._padded(gradient, 2)),
            *(("total", self._padded(each[:, :, None], 3)) for each in totals),
        ]
        (rows, columns), (height, width), features = self._counts, self._sizes, query.shape[3]
        grid, scratch = (*query.shape[:2], rows, columns), [(height, features)]
        found = self._call(
            self._query_gradient, grid, self._by_query, mask, inputs, inputs[:1], scratch
        )
        by_key, scratch = (*key.shape[:2], columns, self._group, rows), [(width, features)] * 2
        found += self._call(
            self._key_gradients, by_key, self._by_key, mask, inputs, inputs[1:3], scratch
        )
        lengths = query.shape[2], key.shape[2], key.shape[2]
        return [each[:, :, :length] for each, length in zip(found, lengths, strict=True)]
