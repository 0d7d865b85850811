"""Records the Pallas kernel that Helion generated, when its host code launches it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from helion.runtime.pallas import jax_export
from jax import Array, lax

from deferfuse.backends.pjrt import client
from deferfuse.compat import helion_tensors
from deferfuse.graph.arrays import Sizes
from deferfuse.tpu.pallas.calls import Kernel, device_of, type_of

_kernels: dict[Hashable, Kernel] = {}


def _is_operand(argument: Any) -> bool:
    """A tensor that is only written is on the meta device."""
    return isinstance(argument, torch.Tensor) and not argument.is_meta


def _updated(options: dict[str, Any]) -> list[int]:
    """The places of the arguments that the kernel writes in place."""
    in_place = options.get("_inplace_indices") or ()
    return [place for place in options.get("_output_indices") or () if place in in_place]


def _whole_blocks(shapes: dict[int, Sizes], options: dict[str, Any]) -> dict[int, Sizes]:
    """Pallas's interpreter cannot copy part of a block, so off a TPU the tensors are padded."""
    if client.backend().has_mosaic:
        return shapes
    padded = dict(shapes)
    for place, blocks in zip(shapes, options.get("_block_spec_info") or (), strict=False):
        if blocks is not None and place not in (options.get("_hbm_arg_indices") or ()):
            padded[place] = tuple(
                size + -size % block if block is not None and block < size else size
                for size, block in zip(shapes[place], blocks[0], strict=True)
            )
    return padded


def _resized(array: Array, shape: Sizes) -> Array:
    widths = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return lax.pad(array, array.dtype.type(0), widths)


def _trace(
    name: str, body: Any, grid: Any, arguments: Sequence[Any], options: dict[str, Any]
) -> Kernel:
    tensors = {at: each for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
    shapes = {place: tuple(each.shape) for place, each in tensors.items()}
    places = [place for place, each in tensors.items() if _is_operand(each)]
    others = [None if _is_operand(each) else each for each in arguments]
    updated = _updated(options)
    fresh = [place for place in options.get("_output_indices") or () if place not in updated]

    def function(*arrays: Array) -> list[Array]:
        """The new values of the updated arguments, then the results."""
        given = dict(zip(places, arrays, strict=True))
        wrapped: list[Any] = list(others)
        for place, shape in _whole_blocks(shapes, options).items():
            if place in given:
                wrapped[place] = helion_tensors.wrap(jax_export, _resized(given[place], shape))
            else:
                wrapped[place] = wrapped[place].new_empty(shape)
        made: Any = jax_export.default_pallas_jax_launcher(body, grid, *wrapped, **options)
        for place, result in zip(fresh, made if isinstance(made, tuple) else [made], strict=False):
            wrapped[place] = result
        return [
            _resized(helion_tensors.unwrap(wrapped[place]), shapes[place])
            for place in (*updated, *fresh)
        ]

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
