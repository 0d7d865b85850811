"""Matrix products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from deferfuse.ops.dtypes import BOOL, INT32, INT64, cast, computation_dtype, widen
from deferfuse.ops.registry import Shapes, aten, lowering

# Ints, as the defaults are, cost no multiplication. A beta of 0.0 is found at run time.
_PLAIN_FACTORS = {"beta": (0, 1), "alpha": (1,)}

Factor = Array | int


def _sum_of_outer_products(left: Array, right: Array) -> Array:
    def accumulate(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + pair[0][..., :, None] * pair[1][..., None, :], None

    start = jnp.zeros((*left.shape[:-1], right.shape[-1]), left.dtype)
    return lax.scan(accumulate, start, (jnp.moveaxis(left, -1, 0), jnp.moveaxis(right, -2, 0)))[0]


@lowering(aten.mm.default, aten.bmm.default, shapes=Shapes.COPIED, pads=True, rereads=True)
def matrix_product(left: Array, right: Array, *, precision: str) -> Array:
    """The product over equal batch axes, not yet rounded to a narrow float."""
    batch = tuple(range(left.ndim - 2))
    product = partial(
        lax.dot_general,
        dimension_numbers=(((left.ndim - 1,), (right.ndim - 2,)), (batch, batch)),
        precision=precision,
        preferred_element_type=computation_dtype(left.dtype),
    )
    if left.dtype != INT64:
        return product(left, right)
    # The TPU compiler refuses a dot of int64.
    return lax.platform_dependent(left, right, tpu=_sum_of_outer_products, default=product)


@lowering(aten._int_mm, pads=True)
def widening_integer_product(left: Array, right: Array) -> Array:
    if left.dtype != right.dtype:
        left, right = cast(left, INT32), cast(right, INT32)
    return lax.dot(left, right, preferred_element_type=INT32)


@lowering(aten.mv, shapes=Shapes.COPIED, pads=True)
def mv(matrix: Array, vector: Array, *, precision: str) -> Array:
    return matrix_product(matrix, vector[:, None], precision=precision)[:, 0]


@lowering(aten.dot, shapes=Shapes.COPIED, pads=True)
def dot(left: Array, right: Array) -> Array:
    products = widen(left) * widen(right)
    return jnp.sum(products, dtype=products.dtype)


@lowering(aten.vdot, shapes=Shapes.COPIED, pads=True)
def vdot(left: Array, right: Array) -> Array:
    return dot(jnp.conj(left), right)


def _blend(addend: Array, product: Array, beta: Factor, alpha: Factor) -> Array:
    """beta * addend + alpha * product. A beta of zero hides the addend's NaNs."""
    if not isinstance(alpha, int):
        product = product * cast(alpha, product.dtype)
    addend = cast(addend, product.dtype)
    if isinstance(beta, int):
        return product + addend if beta else product
    beta = cast(beta, product.dtype)
    return jnp.where(beta == 0, product, product + beta * addend)


@lowering(
    aten.addmm.default,
    aten.baddbmm.default,
    special=_PLAIN_FACTORS,
    shapes=Shapes.COPIED,
    pads=True,
    rereads=True,
)
def addmm(
    addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    return _blend(addend, matrix_product(left, right, precision=precision), beta, alpha)


@lowering(aten._addmm_activation, special=_PLAIN_FACTORS, pads=True)
def addmm_activation(
    addend: Array,
    left: Array,
    right: Array,
    *,
    beta: Factor,
    alpha: Factor,
    use_gelu: bool,
    precision: str,
) -> Any:
    total = addmm(addend, left, right, beta=beta, alpha=alpha, precision=precision)
    total = widen(cast(total, left.dtype))
    return jax.nn.gelu(total, approximate=False) if use_gelu else jnp.maximum(total, 0)


@lowering(aten.addbmm, special=_PLAIN_FACTORS, shapes=Shapes.COPIED, pads=True)
def addbmm(
    addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    rows = lax.collapse(jnp.moveaxis(left, 0, 1), 1, 3)
    columns = lax.collapse(right, 0, 2)
    return addmm(addend, rows, columns, beta=beta, alpha=alpha, precision=precision)


@lowering(aten.addmv, special=_PLAIN_FACTORS, shapes=Shapes.COPIED, pads=True)
def addmv(
    addend: Array, matrix: Array, vector: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    return _blend(addend, mv(matrix, vector, precision=precision), beta, alpha)


@lowering(aten.addr, special=_PLAIN_FACTORS, promotion="common", pads=True)
def addr(addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor) -> Array:
    outer = left[:, None] * right
    if outer.dtype == BOOL:
        return (addend & (beta != 0)) | (outer & (alpha != 0))
    return _blend(addend, outer, beta, alpha)
