"""SGLang's mixtures of experts. Its own plain form reads the routing, at every layer."""

from typing import Any

from torch import Tensor

from deferfuse.serving import experts
from deferfuse.serving.refusals import refuse


def mixed(layer: Any, hidden: Tensor, routing: Any, config: Any) -> Tensor:
    refuse({"experts that are not gated and summed": config.no_combine or not config.is_gated})
    result = experts.mixed(
        hidden,
        routing.topk_weights,
        routing.topk_ids,
        (layer.w13_weight, layer.w2_weight),
        experts.activation(
            config.activation,
            has_bias=hasattr(layer, "w2_weight_bias"),
            weighs_inputs=config.apply_router_weight_on_input,
            is_clamped=config.swiglu_limit or config.gemm1_clamp_limit or config.gemm1_alpha,
        ),
    )
    return result * (config.routed_scaling_factor or 1)
