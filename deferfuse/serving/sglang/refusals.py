"""What the plugin for SGLang does not do. tests/serving/sglang.toml lists the other fields."""

import dataclasses
from functools import cache
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams

from deferfuse.serving import quantized
from deferfuse.serving.refusals import changed, refuse
from deferfuse.serving.texts import MOST_LOGPROBS

# Each is refused unless it has its default, or is one of `ALLOWED`.
OPTIONS = """
    pp_* dp_size attn_dp_size attn_cp_size moe_dp_size moe_dense_tp_size *dwdp_size dcp_* cp_* ep_*
    *eplb* *elastic* *deepep* *expert* lm_head_vp_size enable_*cp* enable_*tp* enable_dp_*
    enable_kv_cache_sharding *layernorm_sp* *batch_overlap enable_quant_communications base_gpu_id
    gpu_id_step use_ray disaggregation_* *encoder* language_only enable_pd_role_switch is_embedding
    enable_multimodal enable_mis dllm_* uocr_* *engram* inkling2_* training_free_loop *hicache*
    enable_hierarchical_cache *hisparse* *lmcache* *flexkv* *linker* enable_unified_memory *offload*
    kt_* *memory_saver *cpu_backup weight_cache_* remote_instance_* modelexpress_config
    quantization_param_path modelopt_* quantize_and_serve rl_* prefill_kv_cache_dequant_dtype
    prefill_only_disable_kv_cache enable_page_major_kv_layout kv_canary* enable_tf32_matmul
    speculative_* uno_lora_path enable_multi_layer_eagle decoupled_spec_* spec_trace_dir
    enable_lora_overlap_loading decode_attention_backend prefill_attention_backend moe_*_backend
    *gemm*_backend *megakernel *monokernel *symm_mem enable_nccl_nvls enable_deterministic_inference
    enable_custom_logit_processor watermark_* enable_watermark *return*hidden_state*
    aux_hidden_state_capture enable_return_indexer_topk enable_prefill_weight_versions
    debug_tensor_dump_* forward_hooks msprobe_dump_config enable_layerwise_nvtx_marker
    enable_waterfill max_ep_size enable_decoder_swa_bounded_replay
"""
ALLOWED = """
    speculative_algorithm speculative_num_draft_tokens speculative_ngram_max_trie_depth
    disable_shared_experts_fusion
"""
IN_REQUESTS = """
    input_embeds positional_embed_overrides image_data video_data audio_data watermark
    token_ids_logprob* return_sampling_mask return_entropy return_routed_experts return_indexer_topk
    return_hidden_states custom_logit_processor decision_layout multi_item_delimiter_indices
    token_indices_to_pool bidir_prefix_len
"""
# From `stop_strs` on they are SGLang's own notes, with which it would skip its checks.
IN_SAMPLING = "watermark stop_strs stop_regex_strs *_max_len is_normalized"


@cache
def defaults_of(kind: Any) -> dict[str, Any]:
    fields = dataclasses.fields if dataclasses.is_dataclass(kind) else msgspec.structs.fields
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in fields(kind)
    }


def check_arguments(arguments: Any) -> None:
    usual = defaults_of(arguments.__class__)
    choices: dict[str, list[str | None]] = {
        "speculative_algorithm": [None, "NGRAM", "ngram"],
        "kv_cache_dtype": ["auto", "fp8_e4m3", "fp8_e5m2"],
        "attention_backend": [None, "torch_native"],
        "sampling_backend": [None, "pytorch"],
        "lora_backend": [usual["lora_backend"], "torch_native"],
    }
    given = msgspec.structs.asdict(arguments)
    refuse(
        changed(given, usual, OPTIONS)
        | dict.fromkeys(ALLOWED.split(), False)
        | {f"{name}={given[name]}": given[name] not in each for name, each in choices.items()}
    )


def check_model(model: Any) -> None:
    described = model.hf_text_config.to_dict()
    refuse(
        {
            "embedding models": not model.is_generation,
            "multimodal models": model.is_multimodal,
            "encoder-decoder models": model.is_encoder_decoder,
            "multi-head latent attention": model.attention_arch.name != "MHA",
            "chunked local attention": model.attention_chunk_size,
            # As SGLang tells Baichuan-13B from 7B.
            "ALiBi": described.get("model_type") == "baichuan" and model.hidden_size != 4096,
        }
    )
    has_experts = any(described.get(f"{each}_experts") for each in ("num", "num_local", "n_routed"))
    quantized.check_checkpoint(
        model.quantization, described.get("quantization_config"), has_experts
    )


def check_request(manager: Any, request: Any, tokens: Any, **_: Any) -> None:
    """SGLang checks few types, and a wrong one would end the scheduler that receives it."""
    if not isinstance(request, GenerateReqInput):
        return
    given = {name: each for name, each in request.sampling_params.items() if each is not None}
    usual = defaults_of(SamplingParams)
    for field in msgspec.structs.fields(SamplingParams):
        try:
            msgspec.convert(given.get(field.name, usual[field.name]), field.type)
        except msgspec.ValidationError as error:
            raise ValueError(f"{field.name}: {error}") from None
    vocabulary = manager.model_config.vocab_size
    if not all(type(each) is int and 0 <= each < vocabulary for each in tokens or ()):
        raise ValueError(f"input_ids must be integers from 0 to {vocabulary - 1}.")
    refuse(changed(vars(request), defaults_of(GenerateReqInput), IN_REQUESTS), ValueError)
    refuse(
        {
            **changed(usual | given, usual, IN_SAMPLING),
            f"logprobs beyond {MOST_LOGPROBS}": (request.top_logprobs_num or 0) > MOST_LOGPROBS,
            "beam_width": given.get("beam_width", 1) > 1,
        },
        ValueError,
    )
