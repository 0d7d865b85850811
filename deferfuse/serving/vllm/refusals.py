"""What the plugin for vLLM does not do."""

from collections.abc import Callable
from typing import Any

import torch

from deferfuse.serving import quantized
from deferfuse.serving.refusals import changed, refuse
from deferfuse.serving.texts import MOST_LOGPROBS

# Each is refused unless it has its default. tests/serving/vllm.toml lists the others.
OPTIONS = """
    pipeline_parallel_size data_parallel_size enable_expert_parallel enable_elastic_ep enable_eplb
    prefill_context_parallel_size decode_context_parallel_size enable_hc_sp enable_dbo ubatch_size
    enable_fault_tolerance device_ids enable_batch_sharded_sampling kv_transfer_config
    ec_transfer_config kv_offloading_size cpu_offload_gb offload_group_size enable_sleep_mode
    enable_cumem_allocator weight_transfer_config kv_cache_dtype_skip_layers kv_sharing_fast_prefill
    prefix_match_unit quantization_config moe_backend linear_backend attention_backend engram_config
    diffusion_config enable_prompt_embeds enable_return_routed_experts return_sampling_mask
    logits_processors logprobs_mode use_fp64_gumbel enable_trace_replay watermark_config
    fully_sharded_loras profiler_config enable_layerwise_nvtx_tracing ray_workers_use_nsight
"""
IN_REQUESTS = """
    prompt_logprob_token_ids prompt_logprob_start logprob_token_ids thinking_token_budget
    trace_decode_token_ids
"""
FLOAT8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def check_options(original: Callable[[Any], None], arguments: Any) -> None:
    refuse(changed(vars(arguments), vars(type(arguments)(arguments.model)), OPTIONS))
    original(arguments)


def check_configuration(config: Any) -> None:
    model, guessing, stored = config.model_config, config.speculative_config, config.cache_config
    cache_dtypes = "auto", *FLOAT8_CACHES, str(model.dtype).removeprefix("torch.")
    refuse(
        {
            "speculative decoding by another method than ngram": guessing
            and (guessing.method != "ngram" or guessing.rejection_sample_method == "synthetic"),
            f"kv_cache_dtype={stored.cache_dtype}": stored.cache_dtype not in cache_dtypes,
            "LoRA in a mixture of experts": config.lora_config and model.is_moe,
            "pooling models": model.runner_type != "generate",
            "multimodal models": model.is_multimodal_model,
            "encoder-decoder models": model.is_encoder_decoder,
            "state-space and hybrid models": model.is_hybrid or model.is_attention_free,
            "multimodal rotary embeddings": model.uses_mrope,
            "auxiliary outputs, such as routed experts": config.aux_output_config.enabled,
        }
    )
    described = getattr(model.hf_config, "quantization_config", None)
    quantized.check_checkpoint(model.quantization, described, model.is_moe)


def check_attention(selected: Any, wanted: Any) -> None:
    refuse(
        {
            f"the attention backend {getattr(selected, 'name', None)}": selected,
            "multi-head latent attention (set VLLM_MLA_DISABLE=1)": wanted.use_mla,
            "sparse attention": wanted.use_sparse,
            "attention sinks": wanted.has_sink,
            "attention that is not causal": wanted.use_non_causal or wanted.attn_type != "decoder",
        }
    )


def check_request(inputs: Any, params: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    counts = {name: getattr(params, name) or 0 for name in ("logprobs", "prompt_logprobs")}
    refuse(
        {
            **{name: getattr(params, name) is not None for name in IN_REQUESTS.split()},
            **{
                f"{name} beyond {MOST_LOGPROBS}": not 0 <= count <= MOST_LOGPROBS
                for name, count in counts.items()
            },
            "prompt_logprobs with skip_reading_prefix_cache=False": params.prompt_logprobs
            is not None
            and not params.skip_reading_prefix_cache,
        },
        VLLMValidationError,
    )
