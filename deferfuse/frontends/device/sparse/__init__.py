"""Sparse tensors. Each is PyTorch's own bundle of indices and values, which are ordinary tensors.

A kernel here is written in dense ops. It returns NotImplemented for a call that is the CPU's to
answer, or to refuse.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from deferfuse.compat.torch_internals import Key, aten_ops_with_kernels, call_kernel
from deferfuse.frontends.device import fallback
from deferfuse.frontends.device.sparse import compressed, coordinates, products
from deferfuse.ops import schemas
from deferfuse.ops.registry import aten
from deferfuse.record.operators import operator_of

_Kernels = dict[str, Callable[..., Any]]

FROM_DENSE: dict[schemas.Op, Callable[..., Any]] = {
    aten._to_sparse.default: coordinates.from_dense,
    aten._to_sparse.sparse_dim: coordinates.from_dense,
    aten._to_sparse_csr.default: compressed.CONVERSIONS["_to_sparse_csr"],
    aten._to_sparse_csc.default: compressed.CONVERSIONS["_to_sparse_csc"],
}
# The CPU's kernels apply these to the values, by the dense op.
_ON_VALUES = {"abs", "neg", "sqrt", "relu", "tanh", "sin", "expm1", "log1p", "isnan", "isinf"}


def _run(name: str, kernel: Callable[..., Any] | None, /, *arguments: Any, **keywords: Any) -> Any:
    result = NotImplemented if kernel is None else kernel(*arguments, **keywords)
    if result is not NotImplemented:
        return result
    operator = operator_of(schemas.find_op(f"aten::{name}"))
    return fallback.run_on_copies(operator, operator.bind(arguments, keywords))


def _as_on_the_cpu(name: str, key: Key, /, *arguments: Any, **keywords: Any) -> Any:
    return call_kernel(schemas.find_op(f"aten::{name}"), key, *arguments, **keywords)


def register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for layout, module in (("Sparse", coordinates), ("SparseCsr", compressed)):
        own: _Kernels = {**products.KERNELS, **module.KERNELS}
        key, shared = getattr(Key, f"{layout}CPU"), set(module.SHARED_WITH_THE_CPU)
        on_cpu = {each.removeprefix("aten::") for each in aten_ops_with_kernels(f"{layout}CPU")}
        for name in on_cpu | set(own):
            is_shared = name in shared or name.partition(".")[0].rstrip("_") in _ON_VALUES
            kernel = partial(_run, name, own.get(name))
            if is_shared and name not in own:
                kernel = partial(_as_on_the_cpu, name, key)
            library.impl(name, kernel, f"{layout}PrivateUse1")
    return library
