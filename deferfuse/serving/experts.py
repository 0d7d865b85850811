"""A mixture of experts whose shapes do not depend on its routing."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from deferfuse.serving.refusals import refuse
from deferfuse.tpu.ops import ragged_dot

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def activation(
    name: str, *, has_bias: bool, weighs_inputs: bool, is_clamped: object
) -> Callable[[Tensor], Tensor]:
    """It refuses experts that `mixed` would get wrong."""
    refuse(
        {
            f"experts with the activation {name}": name not in _ACTIVATIONS,
            "experts with biases": has_bias,
            "experts that weigh their inputs": weighs_inputs,
            "experts with a clamped activation": is_clamped,
        }
    )
    return _ACTIVATIONS[name]


def routed(
    logits: Tensor, count: int, renormalizes: bool, is_sigmoid: bool
) -> tuple[Tensor, Tensor]:
    """Each token's weights, and its experts."""
    scores = logits.float().sigmoid() if is_sigmoid else logits.float().softmax(-1)
    weights, experts = scores.topk(count)
    return weights / weights.sum(-1, keepdim=True) if renormalizes else weights, experts


def mixed(
    hidden: Tensor,
    weights: Tensor,
    experts: Tensor,
    matrices: tuple[Tensor, Tensor],
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """`matrices` are (expert, out, in): the gates above the ups, and the downs."""
    flat, every = experts.flatten(), torch.arange(len(matrices[0]), device=hidden.device)
    order, sizes = flat.argsort(stable=True), (flat == every[:, None]).sum(1)
    gates, ups = ragged_dot(hidden[order // experts.shape[1]], matrices[0].mT, sizes).chunk(2, -1)
    outputs = ragged_dot(activation(gates) * ups, matrices[1].mT, sizes)[order.argsort()]
    return (outputs.view(*experts.shape, -1) * weights[:, :, None]).sum(1).to(hidden.dtype)
