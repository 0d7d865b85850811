"""vLLM's mixtures of experts. Its own routers and experts are CUDA and Triton kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from deferfuse.compat import patches
from deferfuse.serving import experts
from deferfuse.serving.refusals import refuse

_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Experts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def forward_oot(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        name = layer.activation.value
        refuse(
            {
                f"experts with the activation {name}": name not in _ACTIVATIONS,
                "experts with biases": self.moe.has_bias,
                "experts that weigh their inputs": layer.apply_router_weight_on_input,
                "experts with a clamped activation": getattr(layer, "swiglu_limit", None),
            }
        )
        matrices = layer.w13_weight, layer.w2_weight
        return experts.mixed(x, topk_weights, topk_ids, matrices, _ACTIVATIONS[name])


def _routed(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor, None]:
    weights, chosen = experts.routed(gating_output, topk, renormalize, scoring_func == "sigmoid")
    return weights, chosen.to(indices_type or torch.int32), None


def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(Experts, name=UnquantizedFusedMoEMethod.__name__)
    patches.VLLM_ROUTER.replace(lambda _: _routed)
