"""What the plugin for SGLang does not do."""

from typing import Any

from deferfuse.serving.choices import MOST_LOGPROBS, MOST_NAMED_TOKENS
from deferfuse.serving.refusals import refuse

_OPTIONS = (
    *("speculative_algorithm", "quantization", "enable_lora", "lora_paths", "is_embedding"),
    *("enable_hierarchical_cache", "return_hidden_states_mode", "enable_custom_logit_processor"),
    *("enable_return_hidden_states", "enable_return_routed_experts", "enable_watermark"),
    *("enable_memory_saver", "enable_deterministic_inference", "dllm_algorithm", "cpu_offload_gb"),
)
_IN_REQUESTS = ("token_ids_logprob", "input_embeds", "return_sampling_mask")


def check_arguments(arguments: Any) -> None:
    sizes = "pp_size", "dp_size", "attn_dp_size", "ep_size", "attn_cp_size", "dcp_size"
    backend = arguments.attention_backend
    refuse(
        {
            **{f"--{name.replace('_', '-')}": getattr(arguments, name) for name in _OPTIONS},
            **{f"{name} above 1": (getattr(arguments, name) or 1) > 1 for name in sizes},
            "a kv_cache_dtype other than auto": arguments.kv_cache_dtype != "auto",
            "disaggregation": arguments.disaggregation_mode != "null",
            f"the attention backend {backend}": backend not in (None, "torch_native"),
        }
    )


def check_model(model: Any) -> None:
    refuse(
        {
            "embedding models": not model.is_generation,
            "multimodal models": model.is_multimodal,
            "encoder-decoder models": model.is_encoder_decoder,
            "quantization": model.quantization,
            "multi-head latent attention": model.attention_arch.name != "MHA",
            "chunked local attention": model.attention_chunk_size,
        }
    )


def check_request(manager: Any, request: Any, *_: Any, **__: Any) -> None:
    params = request.sampling_params or {}
    named = len(params.get("logit_bias") or ()) + len(params.get("stop_token_ids") or ())
    refuse(
        {
            **{name: getattr(request, name, None) for name in _IN_REQUESTS},
            "logprobs of the prompt": request.return_logprob and request.logprob_start_len >= 0,
            f"logprobs beyond {MOST_LOGPROBS}": (request.top_logprobs_num or 0) > MOST_LOGPROBS,
            "beam search": (params.get("beam_width") or 1) > 1,
            f"over {MOST_NAMED_TOKENS} biased and stopping tokens": named > MOST_NAMED_TOKENS,
        },
        ValueError,
    )
