"""Matrix products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from deferfuse.numerics.kernels import replaceable
from deferfuse.ops.dtypes import BOOL, INT32, cast, computation_dtype, widen
from deferfuse.ops.registry import Shapes, aten, lowering

# Ints, as the defaults are, cost no multiplication. A beta of 0.0 is found at run time.
PLAIN_FACTORS = {"beta": (0, 1), "alpha": (1,)}

Factor = Array | int


@replaceable
def matrix_product(left: Array, right: Array, *, precision: str) -> Array:
    """The product over equal batch axes, not yet rounded to a narrow float."""
    batch = tuple(range(left.ndim - 2))
    axes = ((left.ndim - 1,), (right.ndim - 2,)), (batch, batch)
    return lax.dot_general(left, right, axes, precision, computation_dtype(left.dtype))


@replaceable
def final_product(left: Array, right: Array, addend: Array | None, *, precision: str) -> Array:
    """An op's whole result, and so one that a kernel may round to the operands' dtype."""
    product = matrix_product(left, right, precision=precision)
    return product if addend is None else product + cast(addend, product.dtype)


@lowering(aten.mm.default, aten.bmm.default, shapes=Shapes.COPIED, pads=True, rereads=True)
def mm(left: Array, right: Array, *, precision: str) -> Array:
    return final_product(left, right, None, precision=precision)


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


def _unless_unwanted(product: Array, alpha: Factor) -> Array:
    """With an alpha of zero BLAS reads no matrix, and so meets no NaN."""
    return product if isinstance(alpha, int) else jnp.where(alpha == 0, 0, product)


def _blend(addend: Array, product: Array, beta: Factor, alpha: Factor) -> Array:
    """beta * addend + alpha * product. A beta of zero hides the addend's NaNs."""
    if not isinstance(alpha, int):
        product = product * cast(alpha, product.dtype)
    addend = cast(addend, product.dtype)
    if isinstance(beta, int):
        return product + addend if beta else product
    beta = cast(beta, product.dtype)
    return jnp.where(beta == 0, product, product + beta * addend)


def blended_product(
    addend: Array, left: Array, right: Array, beta: Factor, alpha: Factor, precision: str
) -> Array:
    product = matrix_product(left, right, precision=precision)
    return _blend(addend, _unless_unwanted(product, alpha), beta, alpha)


@lowering(
    aten.addmm.default,
    aten.baddbmm.default,
    special=PLAIN_FACTORS,
    shapes=Shapes.COPIED,
    pads=True,
    rereads=True,
)
def addmm(
    addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    if isinstance(alpha, int) and isinstance(beta, int):
        return final_product(left, right, addend if beta else None, precision=precision)
    return blended_product(addend, left, right, beta, alpha, precision)


@lowering(aten._addmm_activation, special=PLAIN_FACTORS, pads=True)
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


@lowering(aten.addbmm, special=PLAIN_FACTORS, shapes=Shapes.COPIED, pads=True)
def addbmm(
    addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    rows = lax.collapse(jnp.moveaxis(left, 0, 1), 1, 3)
    columns = lax.collapse(right, 0, 2)
    return addmm(addend, rows, columns, beta=beta, alpha=alpha, precision=precision)


@lowering(aten.addmv, special=PLAIN_FACTORS, shapes=Shapes.COPIED, pads=True)
def addmv(
    addend: Array, matrix: Array, vector: Array, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    return _blend(
        addend, _unless_unwanted(mv(matrix, vector, precision=precision), alpha), beta, alpha
    )


@lowering(aten.addr, special=PLAIN_FACTORS, promotion="common", pads=True)
def addr(addend: Array, left: Array, right: Array, *, beta: Factor, alpha: Factor) -> Array:
    outer = left[:, None] * right
    if outer.dtype == BOOL:
        return (addend & (beta != 0)) | (outer & (alpha != 0))
    return _blend(addend, outer, beta, alpha)
