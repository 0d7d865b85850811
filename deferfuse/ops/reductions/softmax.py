"""Softmax and its relatives."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from deferfuse.ops.dtypes import cast, widen
from deferfuse.ops.registry import Shapes, aten, lowering


def _rows(array: Array) -> Array:
    return jnp.atleast_1d(widen(array))


def _shifted(rows: Array, dim: int) -> Array:
    return rows - jnp.max(rows, dim, keepdims=True)


@lowering(aten._softmax, shapes=Shapes.COPIED, pads=True)
def softmax(source: Array, dim: int, half_to_float: bool = False) -> Array:
    powers = jnp.exp(_shifted(_rows(source), dim))
    return powers * (1 / jnp.sum(powers, dim, keepdims=True))


@lowering(aten._log_softmax, shapes=Shapes.COPIED, pads=True)
def log_softmax(source: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _shifted(_rows(source), dim)
    return shifted - jnp.log(jnp.sum(jnp.exp(shifted), dim, keepdims=True))


@lowering(aten._safe_softmax, shapes=Shapes.COPIED, pads=True)
def safe_softmax(source: Array, dim: int, dtype: np.dtype | None) -> Array:
    """A row that is all -inf gives zeros."""
    rows = _rows(source if dtype is None else cast(source, dtype))
    return jnp.where(jnp.all(rows == -jnp.inf, dim, keepdims=True), 0, softmax(rows, dim))


@lowering(aten._softmax_backward_data, shapes=Shapes.COPIED | Shapes.UNCHECKED, pads=True)
def softmax_backward(gradient: Array, output: Array, dim: int, input_dtype: np.dtype) -> Array:
    gradient, output = _rows(gradient), _rows(output)
    return output * (gradient - jnp.sum(gradient * output, dim, keepdims=True))


@lowering(aten._log_softmax_backward_data, shapes=Shapes.COPIED | Shapes.UNCHECKED, pads=True)
def log_softmax_backward(gradient: Array, output: Array, dim: int, input_dtype: np.dtype) -> Array:
    gradient = _rows(gradient)
    return gradient - jnp.exp(_rows(output)) * jnp.sum(gradient, dim, keepdims=True)


@lowering(aten._masked_softmax, pads=True)
def masked_softmax(source: Array, hidden: Array, dim: int | None, mask_type: int | None) -> Array:
    if hidden.ndim == 2 and source.ndim == 4 and mask_type == 1:
        hidden = hidden[:, None, None, :]  # a padding mask has one row for each sequence
    return softmax(jnp.where(hidden, -jnp.inf, source), -1 if dim is None else dim)


@lowering(aten._masked_softmax_backward, shapes=Shapes.UNCHECKED, pads=True)
def masked_softmax_backward(
    gradient: Array, output: Array, hidden: Array, dim: int | None
) -> Array:
    visible = [jnp.where(hidden, 0, each) for each in (gradient, output)]
    result = softmax_backward(visible[0], visible[1], -1 if dim is None else dim, output.dtype)
    return jnp.where(hidden, 0, result)
