"""What the plugin for vLLM does not do."""

from typing import Any

from deferfuse.serving.choices import MOST_LOGPROBS, MOST_NAMED_TOKENS
from deferfuse.serving.refusals import refuse

_NOT_IN_REQUESTS = (
    *("prompt_logprobs", "prompt_logprob_token_ids", "logprob_token_ids"),
    *("thinking_token_budget", "trace_decode_token_ids"),
)


def check_configuration(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    offload = config.offload_config
    refuse(
        {
            "LoRA": config.lora_config,
            "speculative decoding": config.speculative_config,
            "quantization": model.quantization,
            "a kv_cache_dtype other than auto": config.cache_config.cache_dtype != "auto",
            "KV or encoder cache transfer": config.kv_transfer_config or config.ec_transfer_config,
            "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "watermarks": config.watermark_config,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "expert parallelism": parallel.enable_expert_parallel,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "pooling models": model.runner_type != "generate",
            "multimodal models": model.is_multimodal_model,
            "encoder-decoder models": model.is_encoder_decoder,
            "state-space and hybrid models": model.is_hybrid or model.is_attention_free,
            "multimodal rotary embeddings": model.uses_mrope,
            "prompt embeddings": model.enable_prompt_embeds,
            "custom logits processors": model.logits_processors,
            f"logprobs_mode={model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
            "auxiliary outputs, such as routed experts": config.aux_output_config.enabled,
            "returning sampling masks": model.return_sampling_mask,
        }
    )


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

    named = len(params.logit_bias or ()) + len(params.bad_words_token_ids or ())
    refuse(
        {
            **{name: getattr(params, name) is not None for name in _NOT_IN_REQUESTS},
            f"logprobs beyond {MOST_LOGPROBS}": not 0 <= (params.logprobs or 0) <= MOST_LOGPROBS,
            f"over {MOST_NAMED_TOKENS} biased, banned and stopping tokens": (
                named + len(params.all_stop_token_ids) > MOST_NAMED_TOKENS
            ),
        },
        VLLMValidationError,
    )
