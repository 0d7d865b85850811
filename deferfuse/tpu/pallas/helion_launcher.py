"""Records the Pallas kernel that Helion generated, when its host code launches it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from helion.runtime.pallas import jax_export
from jax import Array

from deferfuse.tpu.pallas.calls import Kernel, device_of, type_of

_kernels: dict[Hashable, Kernel] = {}


def _is_operand(argument: Any) -> bool:
    """A tensor that is only written is on the meta device."""
    return isinstance(argument, torch.Tensor) and not argument.is_meta


def _updated(options: dict[str, Any]) -> list[int]:
    """The places of the arguments that the kernel writes in place."""
    in_place = options.get("_inplace_indices") or ()
    return [place for place in options.get("_output_indices") or () if place in in_place]


def _trace(
    name: str, body: Any, grid: Any, arguments: Sequence[Any], options: dict[str, Any]
) -> Kernel:
    places = [place for place, each in enumerate(arguments) if _is_operand(each)]
    others = [None if _is_operand(each) else each for each in arguments]

    def function(*arrays: Array) -> list[Array]:
        """The new values of the updated arguments, then the results."""
        wrapped: list[Any] = list(others)
        for place, array in zip(places, arrays, strict=True):
            wrapped[place] = jax_export._JaxExportTensor.from_jax(array, device=torch.device("cpu"))
        made: Any = jax_export.default_pallas_jax_launcher(body, grid, *wrapped, **options)
        made = made if isinstance(made, tuple) else (made,)
        updated = [wrapped[place] for place in _updated(options)]
        fresh = made[: len(options.get("_output_indices") or ()) - len(updated)]
        return [each._jax_arr for each in (*updated, *fresh)]

    return Kernel(name, function, [type_of(arguments[place]) for place in places], static="")


@torch.compiler.disable
def launch(body: Any, grid: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    name = f"helion::{body.__name__.removeprefix('_helion_')}"
    tensors = list(filter(_is_operand, arguments))
    device_of(name, tensors)
    described = [
        (each.is_meta, type_of(each)) if isinstance(each, torch.Tensor) else repr(each)
        for each in arguments
    ]
    key = body, grid, repr(options), *described
    if key not in _kernels:
        _kernels[key] = _trace(name, body, grid, arguments, options)
    updated = _updated(options)
    # As on any device, autograd does not see a Helion kernel.
    with torch.no_grad():
        results = _kernels[key](tensors)
        for place, result in zip(updated, results, strict=False):
            arguments[place].copy_(result)
    fresh = results[len(updated) :]
    return fresh[0] if len(fresh) == 1 else tuple(fresh) or None
