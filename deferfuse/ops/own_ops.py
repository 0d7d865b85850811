"""Ops in the `deferfuse` namespace, for work that no ATen op describes in a form fit to lower."""

from collections.abc import Callable
from typing import Any

import torch

from deferfuse.compat.torch_internals import Op
from deferfuse.ops.schemas import find_op

_library = torch.library.Library("deferfuse", "FRAGMENT")


def define(
    schema: str, results: Callable[..., Any], on_cpu: Callable[..., Any] | None = None
) -> Op:
    """A new op, to be lowered with `Shapes.META`. `results` makes its empty results.

    With `on_cpu` it can be interpreted, and need not be compiled for each new size.
    """
    name = _library.define(schema)
    _library.impl(name, results, "Meta")
    if on_cpu is not None:
        _library.impl(name, on_cpu, "CPU")
    return find_op(f"deferfuse::{name}")


def require_floats(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} takes floating-point tensors, and was given {tensor.dtype}.")
