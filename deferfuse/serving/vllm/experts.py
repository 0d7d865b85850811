"""vLLM's mixtures of experts. Its own routers and experts are CUDA and Triton kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from deferfuse.compat import patches
from deferfuse.serving import experts


class Experts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def forward_oot(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        activation = experts.activation(
            layer.activation.value,
            has_bias=self.moe.has_bias,
            weighs_inputs=layer.apply_router_weight_on_input,
            is_clamped=getattr(layer, "swiglu_limit", None),
        )
        matrices = layer.w13_weight, layer.w2_weight
        return experts.mixed(x, topk_weights, topk_ids, matrices, activation)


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
