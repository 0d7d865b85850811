"""The `torch.tpu.pallas` module. It imports no jax until a kernel is defined."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

__all__ = ["jax_op"]


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: int | Sequence[int] | None = None,
) -> Any:
    """Make an annotated JAX or Pallas function the PyTorch op `name`, which is "namespace::op".

    Arguments that are annotated `jax.Array` take tensors, and the others are static. The tensors
    at `donate_argnums` give their memory to the results, and raise if they are read again.
    Without `fn` it is a decorator. The result is a `torch.library.CustomOpDef`.
    """
    from deferfuse.tpu.pallas import operators

    operators.check_name(name)
    define = partial(operators.define, name, donate_argnums=donate_argnums)
    return define if fn is None else define(fn)


def _register() -> None:
    sys.modules["torch.tpu.pallas"] = sys.modules[__name__]
