"""The backward pass of a JAX function, as another JAX function with a signature."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from deferfuse.tpu.pallas.annotations import Parameter, Signature


def signature_of(forward: Signature) -> Signature:
    """It takes the results' gradients and the places of the wanted ones, then the arguments."""
    added = Parameter("gradients", "Tensor[]"), Parameter("wanted", "int[]")
    arguments = (Parameter(f"forward_{each.name}", each.type) for each in forward.parameters)
    return Signature((*added, *arguments), "Tensor[]")


def function_of(name: str, forward: Signature, function: Callable[..., Any]) -> Callable[..., Any]:
    """It computes the forward pass again, so the op saves only its arguments."""

    def backward(gradients: Sequence[Array], wanted: Sequence[int], *arguments: Any) -> list[Array]:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Array)]
        places = [arrays[each] for each in wanted]

        def of_wanted(*chosen: Array) -> list[Array]:
            given = dict(zip(places, chosen, strict=True))
            filled = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
            results = forward.flatten_results(function(*jax.tree.unflatten(structure, filled)))
            return [each for each in results if jnp.issubdtype(each.dtype, jnp.inexact)]

        try:
            _, pull_back = jax.vjp(of_wanted, *(leaves[place] for place in places))
            # PyTorch's complex gradients are the conjugates of JAX's.
            return [jnp.conj(each) for each in pull_back([jnp.conj(each) for each in gradients])]
        except Exception as error:
            raise RuntimeError(
                f"JAX cannot differentiate {name}. Give its function a jax.custom_vjp, or call "
                f"register_autograd on the op. JAX raised {error!r}"
            ) from error

    return backward
