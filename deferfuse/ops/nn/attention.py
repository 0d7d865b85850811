"""Scaled dot-product attention. The device takes the CPU's route to it, and so the CPU's ops.

Arrays are (batch, head, position, feature). On a TPU most calls go to a Pallas kernel, and on a GPU
to cuDNN. Otherwise a large call runs a few heads at a time, so that its scores never all exist.
If it is padded, or one head's are too many, it runs tile by tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from deferfuse.backends.cuda import attention as cudnn
from deferfuse.backends.pjrt import client
from deferfuse.backends.tpu import kernels
from deferfuse.graph.arrays import ArrayType
from deferfuse.ops.bounded import at_bounds
from deferfuse.ops.dtypes import FLOAT32, INT32, cast, computation_dtype, widen
from deferfuse.ops.nn.tiled import additive_masks
from deferfuse.ops.registry import Shapes, aten, lowering
from deferfuse.ops.rounding import hidden_zero, rounded
from deferfuse.ops.sizes import is_at_most

# The scores of one pass. On a CPU they should stay in its cache, and elsewhere in its memory.
_MOST_SCORES_ON_CPU, _MOST_SCORES = 2**18, 2**27
_MOST_PADDED_SCORES = 2**22
# A long causal call is cut into bands of queries, each of which skips the keys after it.
_BANDS, _NARROWEST_BAND = 4, 128
# The kernel pads a length to a multiple of the first, and keeps whole heads in VMEM.
_SHORTEST_FOR_KERNEL, _WIDEST_FOR_KERNEL = 128, 256

Arrays = list[Array]


def _is_static(*arrays: Array) -> bool:
    """A symbolic size cannot be compared, so such a call is one pass of one band."""
    return all(isinstance(size, int) for each in arrays for size in each.shape)


def _by_key_head(array: Array, key: Array) -> Array:
    """Stack the rows of the query heads that share a key head, so that no key is repeated."""
    return array.reshape(*key.shape[:2], -1, array.shape[-1])


@dataclass(frozen=True)
class _Attention:
    causal: bool
    scale: float
    precision: str

    def _product(self, left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
        return lax.dot_general(
            cast(left, right.dtype),
            right,
            (((left_axis,), (right_axis,)), ((0, 1), (0, 1))),
            precision=self.precision,
            preferred_element_type=computation_dtype(right.dtype),
        )

    def _scores(self, first_row: int, mask: Array | None, query: Array, key: Array) -> Array:
        scores = self._product(_by_key_head(query, key), key, 3, 3) * self.scale
        # Contracted into the subtraction of its peak, a large score would differ from itself.
        scores = rounded(scores, hidden_zero()).reshape(*query.shape[:3], key.shape[2])
        if self.causal:
            rows, columns = (lax.broadcasted_iota(INT32, scores.shape[2:], axis) for axis in (0, 1))
            scores = jnp.where(columns <= rows + first_row, scores, -jnp.inf)
        if mask is not None:
            scores = scores + cast(mask, scores.dtype)
        return _by_key_head(scores, key)

    def _bands(
        self, mask: Array | None, key: Array, value: Array, by_query: Sequence[Array]
    ) -> Iterator[tuple[Array, Array, Array, Arrays]]:
        """Each band's scores, keys and values, and its rows of `by_query`, led by the queries."""
        length = by_query[0].shape[2]
        may_cut = self.causal and mask is None and _is_static(key, *by_query)
        if not may_cut or length < 2 * _NARROWEST_BAND:
            yield self._scores(0, mask, by_query[0], key), key, value, list(by_query)
            return
        width = max(-(-length // _BANDS), _NARROWEST_BAND)
        for start in range(0, length, width):
            rows = [each[:, :, start : start + width] for each in by_query]
            keys, values = (each[:, :, : start + width] for each in (key, value))
            yield self._scores(start, mask, rows[0], keys), keys, values, rows

    def forward(self, mask: Array | None, key: Array, value: Array, query: Array) -> Arrays:
        outputs, log_totals = [], []
        for scores, _, values, (queries,) in self._bands(mask, key, value, [query]):
            peak = jnp.max(scores, -1, keepdims=True)
            # A query that may attend to nothing gives zeros.
            peak = jnp.where(peak == -jnp.inf, 0, peak)
            powers = jnp.exp(scores - peak)
            total = jnp.sum(powers, -1, keepdims=True)
            total = jnp.where(total == 0, 1, total)
            output = self._product(powers, values, 3, 2) / total
            outputs.append(output.reshape(*queries.shape[:3], -1))
            log_totals.append((peak + jnp.log(total)).reshape(queries.shape[:3]))
        return [jnp.concatenate(outputs, 2), jnp.concatenate(log_totals, 2)]

    def backward(self, mask: Array | None, key: Array, value: Array, *by_query: Array) -> Arrays:
        of_query, of_key, of_value = [], [], []
        for scores, keys, values, rows in self._bands(mask, key, value, by_query):
            query, gradient, output, log_total = (_by_key_head(each, key) for each in rows)
            weights = jnp.exp(scores - log_total)
            average = jnp.sum(widen(gradient) * widen(output), -1, keepdims=True)
            slopes = weights * (self._product(gradient, values, 3, 3) - average)
            unseen = [(0, 0), (0, 0), (0, key.shape[2] - keys.shape[2]), (0, 0)]
            of_query.append(self._product(slopes, keys, 3, 2).reshape(rows[0].shape))
            of_key.append(jnp.pad(self._product(slopes, query, 2, 2), unseen))
            of_value.append(jnp.pad(self._product(weights, gradient, 2, 2), unseen))
        return [
            jnp.concatenate(of_query, 2) * self.scale,
            reduce(jnp.add, of_key) * self.scale,
            reduce(jnp.add, of_value),
        ]


def _mask_of_units(mask: Array | None, units: Array, key_heads: int) -> Array | None:
    """The mask for some units, each of which is one key head of one batch entry."""
    if mask is None or math.prod(mask.shape[:-2]) == 1:
        return mask
    mask = mask.reshape(len(mask), min(mask.shape[1], key_heads), -1, *mask.shape[2:])
    places = units // key_heads % mask.shape[0], units % mask.shape[1]
    return mask.at[places].get(mode="promise_in_bounds")


def _in_passes(
    function: Callable[..., Arrays], most_scores: int, mask: Array | None, *arrays: Array
) -> Arrays:
    """`arrays` begin with the keys, the values and the queries. The results come flattened."""
    key, _, query = arrays[:3]
    count = math.prod(key.shape[:2])
    fitting = max(most_scores * count // (math.prod(query.shape[:3]) * key.shape[2]), 1)
    size = next(each for each in range(min(fitting, count), 0, -1) if count % each == 0)

    def run(part: Arrays) -> Arrays:
        return function(_mask_of_units(mask, part[0], key.shape[1]), *part[1:])

    if size == count:
        results = function(mask, *arrays)
    else:
        parts = [each.reshape(count // size, size, -1, *each.shape[2:]) for each in arrays]
        results = lax.map(run, [jnp.arange(count, dtype=INT32).reshape(-1, size), *parts])
    return [each.reshape(*key.shape[:2], -1) for each in results]


def _run(function: Callable[..., Arrays], mask: Array | None, *arrays: Array) -> Arrays:
    key, _, query = arrays[:3]
    scores = math.prod(query.shape[:3]) * key.shape[2]
    if not _is_static(*arrays) or scores <= _MOST_SCORES_ON_CPU:
        return function(mask, *arrays)
    results: Arrays = lax.platform_dependent(
        mask,
        *arrays,
        cpu=partial(_in_passes, function, _MOST_SCORES_ON_CPU),
        default=partial(_in_passes, function, _MOST_SCORES),
    )
    return results


def suits_kernel(query: Array, key: Array) -> bool:
    return (
        client.backend().has_mosaic
        and _is_static(query, key)
        and query.dtype in (jnp.float32, jnp.bfloat16)
        and min(query.shape[2], key.shape[2]) >= _SHORTEST_FOR_KERNEL
        and query.shape[3] <= _WIDEST_FOR_KERNEL
    )


def _suits_cudnn(query: Array, key: Array, value: Array, mask: Array | None, causal: bool) -> bool:
    return (
        client.backend().has_cudnn_attention(client.device())
        and _is_static(query, key)
        and min(query.shape[2], key.shape[2]) >= _SHORTEST_FOR_KERNEL
        and cudnn.suits(query, key, value, mask, causal)
    )


def _run_kernel(
    plain: _Attention,
    direction: str,
    results: Sequence[Array | ArrayType],
    mask: Array | None,
    *arrays: Array,
) -> Arrays:
    """`results` have the types of the kernel's."""
    # Importing Pallas would slow every start.
    from deferfuse.backends.tpu.flash_attention import FlashAttention

    key, _, query = arrays[:3]
    precision = lax.Precision(plain.precision).name.lower()
    kernel = FlashAttention(plain.causal, plain.scale, precision, query.shape, key.shape)
    function = getattr(kernel, direction)
    types = [ArrayType(each.shape, each.dtype) for each in results]
    if mask is None:
        return kernels.call(partial(function, None), arrays, types)
    mask = jnp.broadcast_to(mask, (*(1, 1, 1, *mask.shape)[-4:-1], key.shape[2]))
    return kernels.call(function, [mask, *arrays], types)


def _needs_tiles(query: Array, key: Array) -> bool:
    rows, columns = query.shape[2], key.shape[2]
    if _is_static(query, key):
        return query.shape[1] // key.shape[1] * rows * columns > _MOST_SCORES
    # A few queries, as in decoding, have no more scores than the keys have features.
    is_few = is_at_most(rows, query.shape[3])
    return not is_few and not is_at_most(
        query.size // query.shape[3] * columns, _MOST_PADDED_SCORES
    )


def _run_tiles(
    plain: _Attention, direction: str, results: Sequence[Any], mask: Array | None, *arrays: Array
) -> Arrays:
    """As `_run_kernel`, on any platform and with sizes that may be symbols."""
    types = [ArrayType(each.shape, each.dtype) for each in results]
    lengths = [jnp.asarray(arrays[at].shape[2], INT32) for at in (2, 0)]
    masks = [] if mask is None else [lax.expand_dims(mask, range(4 - mask.ndim))]

    def run(rows: Array, columns: Array, *padded: Array) -> Arrays:
        mask, padded = padded[0] if masks else None, padded[len(masks) :]
        key, _, query = padded[:3]
        if not suits_kernel(query, key):
            scoring = additive_masks.Scoring(plain.causal, mask, rows, columns)
            function = getattr(additive_masks, direction)
            return list(function(scoring, plain.scale, plain.precision, *padded))
        padding = jnp.where(jnp.arange(key.shape[2]) < columns, 0, -jnp.inf).astype(query.dtype)
        mask = padding if mask is None else mask + padding
        total = ArrayType(query.shape[:3], FLOAT32)
        shaped = (query, total) if direction == "forward" else (query, key, key)
        return _run_kernel(plain, direction, shaped, mask, *padded)

    return at_bounds(run, [*lengths, *masks, *arrays], types)


def _choose(
    plain: _Attention, direction: str, results: Sequence[Any], mask: Array | None, *arrays: Array
) -> Arrays:
    key, _, query = arrays[:3]
    if suits_kernel(query, key):
        return _run_kernel(plain, direction, results, mask, *arrays)
    if _needs_tiles(query, key):
        return _run_tiles(plain, direction, results, mask, *arrays)
    return _run(getattr(plain, direction), mask, *arrays)


def _describe(query: Array, causal: bool, scale: float | None, precision: str) -> _Attention:
    return _Attention(causal, 1 / math.sqrt(query.shape[-1]) if scale is None else scale, precision)


@lowering(
    aten._scaled_dot_product_flash_attention_for_cpu,
    shapes=Shapes.COPIED | Shapes.GROUPED_HEADS,
    pads=True,
)
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    precision: str,
) -> Arrays:
    plain = _describe(query, causal, scale, precision)
    if _suits_cudnn(query, key, value, attn_mask, causal):
        return cudnn.forward(causal, plain.scale, query, key, value)
    results = query, ArrayType(query.shape[:3], computation_dtype(query.dtype))
    return _choose(plain, "forward", results, attn_mask, key, value, query)


@lowering(
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    shapes=Shapes.COPIED | Shapes.UNCHECKED | Shapes.GROUPED_HEADS,
    pads=True,
)
def attention_backward(
    gradient: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    log_total: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    precision: str,
) -> Arrays:
    plain = _describe(query, causal, scale, precision)
    if _suits_cudnn(query, key, value, attn_mask, causal):
        return cudnn.backward(causal, plain.scale, query, key, value, log_total, output, gradient)
    arrays = key, value, query, gradient, output, log_total[..., None]
    return _choose(plain, "backward", (query, key, value), attn_mask, *arrays)
