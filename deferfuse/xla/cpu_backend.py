"""What XLA's CPU backend needs in order to be right and fast."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
OPTIONS: dict[str, bool | int | str] = {
    # Without the first pass, an optimization barrier also stops fusion. The second makes every
    # reduction twice as slow for the sake of long sums, which `_sum` splits instead.
    "xla_disable_hlo_passes": "cse_barrier_expander,tree_reduction_rewriter",
    # The YNN library's fused reductions drop NaN from max, and drop casts to narrower floats.
    _LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION",
}
# In multiplications. From here the library's products are faster than Eigen's, by a quarter.
_LARGE_PRODUCT = 2**27

# A running float32 sum of more terms than this drifts out of PyTorch's tolerance.
_LONGEST_SUM, _PIECE = 1024, 256
_ROWS, _CACHED = 8, 2**14


def options_for(module: Any) -> dict[str, str]:
    """What to add to OPTIONS for this program. It follows from the program, and so from the key."""
    sizes = [0]

    def measure(operation: Any) -> Any:
        if operation.name == "stablehlo.dot_general":
            numbers = hlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
            depth = [
                operation.operands[0].type.shape[axis]
                for axis in numbers.lhs_contracting_dimensions
            ]
            sizes.append(math.prod([*operation.results[0].type.shape, *depth]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(measure)
    if max(sizes) < _LARGE_PRODUCT:
        return {}
    return {_LIBRARY: f"{OPTIONS[_LIBRARY]},LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def _running_sum(array: Array, axes: Sequence[int]) -> Array:
    # With `lax.add` itself, this would be the primitive that is being lowered.
    return lax.reduce(array, array.dtype.type(0), lambda total, term: total + term, axes)


def _sum_in_pieces(array: Array, axes: list[int], axis: int, piece: int, strided: bool) -> Array:
    """First sum `piece` terms at a time along `axis`: neighbours, or else evenly spread ones."""
    count = array.shape[axis] // piece
    split = (piece, count) if strided else (count, piece)
    pieces = lax.slice_in_dim(array, 0, count * piece, axis=axis)
    pieces = pieces.reshape(*array.shape[:axis], *split, *array.shape[axis + 1 :])
    total = _sum(lax.optimization_barrier(_running_sum(pieces, [axis + (not strided)])), axes=axes)
    if count * piece == array.shape[axis]:
        return total
    return total + _sum(lax.slice_in_dim(array, count * piece, None, axis=axis), axes=axes)


def _sum(array: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """Sum in stages. A barrier keeps XLA from joining them again."""
    axes = sorted(axes)
    sizes = [array.shape[axis] for axis in axes]
    terms = math.prod(sizes)
    if terms <= 2 * _ROWS or not jnp.issubdtype(array.dtype, jnp.inexact):
        return _running_sum(array, axes)
    if math.prod(array.shape[axes[-1] + 1 :]) > 1 and array.size >= _CACHED:
        # XLA walks down each column by itself, which is seven times as slow as adding rows.
        axis = axes[sizes.index(max(sizes))]
        return _sum_in_pieces(array, axes, axis, min(_ROWS, max(sizes)), strided=True)
    if terms <= _LONGEST_SUM:
        return _running_sum(array, axes)
    if sizes[-1] > _LONGEST_SUM:
        return _sum_in_pieces(array, axes, axes[-1], _PIECE, strided=False)
    outer = next(at for at in range(len(axes)) if math.prod(sizes[at:]) <= _LONGEST_SUM)
    return _sum(lax.optimization_barrier(_running_sum(array, axes[outer:])), axes=axes[:outer])


_as_rule = partial(mlir.lower_fun, multiple_results=False)
_RULES: Any = ((lax.reduce_sum_p, _as_rule(_sum)),)
# These replace JAX's rules in deferfuse's own programs only.
LOWERING_PARAMETERS = mlir.LoweringParameters(override_lowering_rules=_RULES)
