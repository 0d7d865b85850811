"""The `torch.tpu.ops` module, with TorchTPU's names. docs/porting.md says how each differs."""

from deferfuse.tpu.ops.attention import splash_sdpa
from deferfuse.tpu.ops.barriers import optimization_barrier
from deferfuse.tpu.ops.collectives import (
    all_gather_dim,
    ragged_all_to_all,
    recv,
    reduce_scatter_dim,
    send,
)
from deferfuse.tpu.ops.jagged import align_jagged_to_multiple, strip_jagged_padding
from deferfuse.tpu.ops.pooling import (
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)
from deferfuse.tpu.ops.ragged import ragged_dot, ragged_dot_weight_grad
from deferfuse.tpu.ops.sparse import (
    sparse_dense_matmul,
    sparse_dense_matmul_activation_unstack,
    sparse_dense_matmul_grad_with_adagrad,
    sparse_dense_matmul_grad_with_adam,
    sparse_dense_matmul_grad_with_sgd,
    sparse_dense_matmul_gradient_stack,
    sparse_gather,
    sparse_gather_backward,
    sparse_iota,
    sparse_map_row,
)

__all__ = [
    "align_jagged_to_multiple",
    "all_gather_dim",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "recv",
    "reduce_scatter_dim",
    "send",
    "sparse_dense_matmul",
    "sparse_dense_matmul_activation_unstack",
    "sparse_dense_matmul_grad_with_adagrad",
    "sparse_dense_matmul_grad_with_adam",
    "sparse_dense_matmul_grad_with_sgd",
    "sparse_dense_matmul_gradient_stack",
    "sparse_gather",
    "sparse_gather_backward",
    "sparse_iota",
    "sparse_map_row",
    "splash_sdpa",
    "strip_jagged_padding",
]
