"""The `torch.tpu.pallas` module. It imports no jax until a kernel is defined."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from deferfuse.tpu import absent

__all__ = ["get_pallas_mesh", "jax_op"]


def __getattr__(name: str) -> Any:
    if name == "verifier":
        # `from ... import` would replace an `AttributeError` with an error of its own.
        raise ImportError(absent.explanation("torch.tpu.pallas.verifier"))
    raise AttributeError(f"module 'torch.tpu.pallas' has no attribute {name!r}")


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: int | Sequence[int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
) -> Any:
    """Make an annotated JAX or Pallas function the PyTorch op `name`, which is "namespace::op".

    Arguments that are annotated `jax.Array` take tensors, and the others are static. The tensors
    at `donate_argnums` give their memory to the results, and raise if they are read again.
    With a `mesh`, the tensors are this rank's shards of the arrays that the function sees.
    Without `fn` it is a decorator. The result is a `torch.library.CustomOpDef`.
    """
    from deferfuse.tpu.pallas import meshes, operators

    operators.check_name(name)
    parts = mesh, input_partition_specs, output_partition_specs
    sharding = None if all(each is None for each in parts) else meshes.Sharding(*parts)
    define = partial(operators.define, name, donate_argnums=donate_argnums, sharding=sharding)
    return define if fn is None else define(fn)


def get_pallas_mesh(
    axis_names: Sequence[str] | str,
    mesh_shape: Sequence[int] | None = None,
    process_group: Any = None,
) -> Any:
    """A `jax.sharding.Mesh` of the group's devices, in the order of their ranks."""
    from deferfuse.tpu.pallas import meshes

    return meshes.mesh_of(axis_names, mesh_shape, process_group)
