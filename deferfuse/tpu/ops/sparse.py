"""TorchTPU's ops for SparseCores. Only the two whose meaning does not rest on the chip work."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

_PADDING = 2**31 - 1  # as SparseCore preprocessing marks an unused index


def sparse_gather(
    row_pointers: Tensor, indices: Tensor, operand: Tensor, max_non_zeroes_per_row: int
) -> Tensor:
    """The rows of `operand` at `indices`, and zeros where an index is padding."""
    if operand.dim() != 2 or indices.shape != (len(row_pointers) * max_non_zeroes_per_row,):
        raise RuntimeError(
            f"sparse_gather expected a matrix and {len(row_pointers)} x {max_non_zeroes_per_row} "
            f"indices, but got sizes {list(operand.shape)} and {list(indices.shape)}."
        )
    is_unused = indices == _PADDING
    return operand.index_select(0, indices.masked_fill(is_unused, 0)).masked_fill(
        is_unused[:, None], 0
    )


def sparse_gather_backward(grad_output: Tensor, indices: Tensor, grad_operand: Tensor) -> Tensor:
    """`grad_operand`, plus each row of `grad_output` at its index."""
    is_unused = indices == _PADDING
    rows = grad_output.masked_fill(is_unused[:, None], 0)
    return torch.index_add(grad_operand, 0, indices.masked_fill(is_unused, 0), rows)


def _refused(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"torch.tpu.ops.{name} is not supported: its tensors are laid out for a chip's "
            "SparseCores, in a way that is not documented. Use torch.nn.EmbeddingBag or TorchRec."
        )

    return refuse


sparse_dense_matmul = _refused("sparse_dense_matmul")
sparse_dense_matmul_activation_unstack = _refused("sparse_dense_matmul_activation_unstack")
sparse_dense_matmul_grad_with_adagrad = _refused("sparse_dense_matmul_grad_with_adagrad")
sparse_dense_matmul_grad_with_adam = _refused("sparse_dense_matmul_grad_with_adam")
sparse_dense_matmul_grad_with_sgd = _refused("sparse_dense_matmul_grad_with_sgd")
sparse_dense_matmul_gradient_stack = _refused("sparse_dense_matmul_gradient_stack")
sparse_iota = _refused("sparse_iota")
sparse_map_row = _refused("sparse_map_row")
