"""Products whose operands are narrower than their result: `out_dtype=`, and scaled float8.

The CPU lacks most of them, so their checks are written here, with the messages that PyTorch has.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from deferfuse.numerics.floats import SCALED_BLOCK
from deferfuse.numerics.kernels import replaceable
from deferfuse.numerics.sizes import fitted
from deferfuse.ops.dtypes import FLOAT32, cast
from deferfuse.ops.linalg.matmul import PLAIN_FACTORS, Factor, blended_product, matrix_product
from deferfuse.ops.registry import Shapes, aten, lowering

PRODUCT: Any = {"shapes": Shapes.META, "pads": True, "rereads": True}
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
# As `torch.nn.functional.ScalingType` numbers them.
_TENSOR, _ROW, _BLOCK_OF_A_ROW, _SQUARE_BLOCK = 0, 1, 4, 5


def require(holds: bool, message: str, error: type[Exception] = RuntimeError) -> None:
    if not holds:
        raise error(message)


def _result(like: Tensor, shape: Sequence[int], dtype: torch.dtype, out: Sequence[Tensor]) -> Any:
    for each in out:
        require(each.dtype == dtype, "out_dtype must be the same as the dtype of the out tensor")
    return [out[0].resize_(shape) if out else like.new_empty(shape, dtype=dtype)]


def _product_shape(left: Tensor, right: Tensor, rank: int) -> tuple[int, ...]:
    for name, each in (("self", left), ("mat2", right)):
        require(each.dim() == rank, f"{name} must be {'a matrix' if rank == 2 else 'a 3D tensor'}")
    sizes = " and ".join("x".join(map(str, each.shape)) for each in (left, right))
    fits = left.shape[:-2] == right.shape[:-2] and left.size(-1) == right.size(-2)
    require(fits, f"mat1 and mat2 shapes cannot be multiplied ({sizes})")
    return *left.shape[:-1], right.size(-1)


def _widened_shape(left: Tensor, right: Tensor, dtype: torch.dtype, rank: int) -> tuple[int, ...]:
    require(left.dtype == right.dtype, "input dtypes must be the same")
    is_widened = dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    message = "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
    require(is_widened or dtype == left.dtype, message)
    return _product_shape(left, right, rank)


def _lower_widened(product: Any, sum_with_product: Any, rank: int) -> None:
    def of_product(left: Tensor, right: Tensor, dtype: torch.dtype, *out: Tensor) -> Any:
        return _result(left, _widened_shape(left, right, dtype, rank), dtype, out)

    def of_sum(addend: Tensor, left: Tensor, right: Tensor, dtype: Any, *rest: Any) -> Any:
        shape = _widened_shape(left, right, dtype, rank)
        message = "self dtype must be the same as either out_dtype or mat1 dtype"
        require(addend.dtype in (dtype, left.dtype), message)
        return _result(left, addend.expand(shape).shape, dtype, rest[2:])

    lowering(product.dtype, empty_results=of_product, **PRODUCT)(widened_product)
    lowering(sum_with_product.dtype, empty_results=of_sum, special=PLAIN_FACTORS, **PRODUCT)(
        widened_sum
    )


def widened_product(left: Array, right: Array, dtype: Any, *, precision: str) -> Array:
    return matrix_product(left, right, precision=precision)


def widened_sum(
    addend: Array, left: Array, right: Array, _: Any, *, beta: Factor, alpha: Factor, precision: str
) -> Array:
    return blended_product(addend, left, right, beta, alpha, precision)


_lower_widened(aten.mm, aten.addmm, 2)
_lower_widened(aten.bmm, aten.baddbmm, 3)


@replaceable
def scaled_product(left: Array, right: Array, left_scale: Array, right_scale: Array) -> Array:
    """The scales broadcast to (blocks, rows, 1) and to (blocks, 1, columns).

    Each block is a product of its own, since scaling the operands first would widen or round them.
    """

    def product(first: Array, second: Array, of_first: Array, of_second: Array) -> Array:
        return matrix_product(first, second, precision="default") * of_first * of_second

    if (count := len(left_scale)) == 1:
        return product(left, right, left_scale[0], right_scale[0])
    left = fitted(left, (left.shape[0], count * SCALED_BLOCK)).reshape(-1, count, SCALED_BLOCK)
    right = fitted(right, (count * SCALED_BLOCK,)).reshape(count, SCALED_BLOCK, -1)
    blocks = jnp.moveaxis(left, 1, 0), right, left_scale, right_scale
    start = jnp.zeros((left.shape[0], right.shape[2]), FLOAT32)
    return lax.scan(lambda total, each: (total + product(*each), None), start, blocks)[0]


def _covering(size: int) -> int:
    return -(-size // SCALED_BLOCK)


def _scaled_result(
    left: Tensor, right: Tensor, bias: Any, dtype: Any, out: Sequence[Tensor]
) -> Any:
    shape = _product_shape(left, right, 2)
    for name, each in (("mat1", left), ("mat2", right)):
        require(each.dtype in _FLOAT8, f"Expected {name} to be Float8 matrix got {each.dtype}")
    if bias is not None:
        require(bias.numel() == shape[1], f"Bias must be size {shape[1]} but got {bias.numel()}")
    return _result(left, shape, dtype or (out[0] if out else left).dtype, out)


def _check_scales(fit: bool, left: Tensor, right: Tensor, scales: Sequence[Tensor]) -> None:
    (rows, depth), columns = left.shape, right.size(1)
    given = ", ".join(f"{each.dtype} {tuple(each.shape)}" for each in scales)
    message = (
        "Invalid scaling configuration. The scales must be float32, and be for each tensor, for "
        f"each of {rows} rows and {columns} columns, or for {_covering(depth)} blocks of 1x128 or "
        f"128x128. Got {given}."
    )
    require(fit and all(each.dtype == torch.float32 for each in scales), message, ValueError)


def _float8_results(left: Tensor, right: Tensor, first: Tensor, second: Tensor, *rest: Any) -> Any:
    results = _scaled_result(left, right, rest[0], rest[2], rest[4:])
    (rows, depth), columns = left.shape, right.size(1)
    fit = first.numel() == second.numel() == 1 or any(
        first.shape in ((rows, blocks), (_covering(rows), blocks))
        and second.shape in ((blocks, columns), (blocks, _covering(columns)))
        for blocks in (1, _covering(depth))
    )
    _check_scales(fit, left, right, (first, second))
    return results


def _spread(scale: Array, count: Any) -> Array:
    """Scales of (blocks, rows), from those of each row, of every 128 rows, or of all."""
    if scale.shape[1] in (1, count):
        return scale
    return scale[:, lax.iota(jnp.int32, count) // SCALED_BLOCK]


def _scaled(left: Array, right: Array, first: Array, second: Array, bias: Array | None) -> Array:
    first, second = _spread(first, left.shape[0]), _spread(second, right.shape[1])
    product = scaled_product(left, right, first[:, :, None], second[:, None])
    return product if bias is None else product + cast(bias, FLOAT32).reshape(-1)


@lowering(aten._scaled_mm, empty_results=_float8_results, **PRODUCT)
def float8_product(
    left: Array, right: Array, first: Array, second: Array, bias: Array | None, *options: Any
) -> Array:
    """As on the CPU, `scale_result` changes nothing."""
    first, second = (each if each.ndim == 2 else each.reshape(1, 1) for each in (first, second))
    return _scaled(left, right, first.T, second, bias)


def _recipe_results(left: Tensor, right: Tensor, *rest: Any) -> Any:
    results = _scaled_result(left, right, rest[6], rest[7], rest[10:])
    require(list(rest[8]) in ([], [1, 0], [-1, -2]), "contraction_dim must be that of `a @ b`")
    blocks = _covering(left.size(1))

    def fits(scales: list[Tensor], recipes: list[int], swizzles: list[int], count: int) -> bool:
        if len(scales) != 1 or len(recipes) != 1 or any(swizzles):
            return False
        # cuBLAS wants the blocks of a square recipe filled up to a multiple of four.
        squares = [(each, _covering(count)) for each in (blocks, blocks + -blocks % 4)]
        by_recipe = {
            _TENSOR: scales[0].numel() == 1,
            _ROW: scales[0].shape in ((count, 1), (1, count), (count,)),
            _BLOCK_OF_A_ROW: scales[0].shape == (count, blocks),
            _SQUARE_BLOCK: scales[0].shape in squares,
        }
        return by_recipe.get(recipes[0], False)

    fit = fits(rest[0], rest[1], rest[2], len(left)) and fits(
        rest[3], rest[4], rest[5], right.size(1)
    )
    fit = fit and (rest[1][0] > _ROW) == (rest[4][0] > _ROW)
    _check_scales(fit, left, right, [*rest[0], *rest[3]])
    return results


@lowering(aten._scaled_mm_v2, empty_results=_recipe_results, **PRODUCT)
def float8_product_by_recipes(left: Array, right: Array, *rest: Any) -> Array:
    def by_block(scale: Array, recipe: int) -> Array:
        if recipe == _SQUARE_BLOCK:
            return scale[: _covering(left.shape[1])]
        return scale.T if recipe == _BLOCK_OF_A_ROW else scale.reshape(1, -1)

    first, second = (by_block(rest[at][0], rest[at + 1][0]) for at in (0, 3))
    return _scaled(left, right, first, second, rest[6])
